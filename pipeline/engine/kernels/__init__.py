"""The operations of the forward pass, tuned for each device."""
