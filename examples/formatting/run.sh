#!/usr/bin/env bash
# Does a model predict formatted code better if its training data went through black?
# Run it in an empty folder. The same command again resumes. docs/recipe.md has the results.
set -euo pipefail
recipe=$(dirname "$0")

python "$recipe/sources.py"
codemill tokenizer --config "$recipe/tokenizer.toml"

codemill prepare --config "$recipe/prepare.toml" --format none --output data/plain
codemill prepare --config "$recipe/prepare.toml" --format black --output data/black

codemill train --config "$recipe/train.toml" --data data/plain --output models/plain
codemill train --config "$recipe/train.toml" --data data/black --output models/black

codemill evaluate --config "$recipe/evaluate.toml" --model models/plain --output runs/plain
codemill evaluate --config "$recipe/evaluate.toml" --model models/black --output runs/black

codemill compare runs/plain runs/black
