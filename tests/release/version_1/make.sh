#!/bin/sh
# How the files here were made. They are never made again: see docs/formats.md.
set -eu
mkdir /tmp/codemill
cp -R "$(dirname "$0")/inputs" /tmp/codemill
cd /tmp/codemill

prepare() {
    layout=$1
    shift
    codemill prepare inputs/code.jsonl --tokenizer inputs/tokenizer.json --max-reject-rate 0.2 \
        --layout "$layout" --output "datasets/$layout" "$@"
}
prepare padded --seq-len 15 --sliding-stride 8 --mode prompt --dedup exact
prepare documents
prepare packed --seq-len 15 --split 3,4,3 --decontaminate inputs/tasks.jsonl
prepare labelled --seq-len 8 --labels even,odd --text-field code
prepare blocks --seq-len 12
prepare eval-blocks --seq-len 12

codemill train --data datasets/packed --output model --arch llama --layers 1 --width 4 --heads 1 \
    --arch-config inputs/arch.json --steps 2 --batch-size 2 --learning-rate 0.05 --device cpu
codemill generate inputs/tasks.jsonl --output samples.jsonl --model model --limit 1 -n 2 \
    --max-tokens 4 --stop '
' --ban x --device cpu
cat > theirs.jsonl <<'END'
{"task_id": "one", "completion": "\n"}
{"task_id": "one", "completion": "\n1 / 0\n"}
{"task_id": "two", "completion": "\n"}
{"task_id": "two", "completion": "\n"}
END
codemill score theirs.jsonl --tasks inputs/tasks.jsonl --output scores -k 1,2
rm theirs.jsonl model/loss.png scores/report.html  # Nothing reads the last two, and they are large.
