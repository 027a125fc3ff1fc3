"""How records become rows. Planning places every row; rendering fills them."""
