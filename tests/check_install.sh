#!/usr/bin/env bash
# Install without extras into a new environment outside the checkout, and use it as the README says.
# Usage: tests/check_install.sh wheel|git. The second installs the last commit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH" XDG_CACHE_HOME="$work/cache"
unset PYTHONPATH

if [ "$1" = git ]; then
    package="git+file://$checkout"
else
    mkdir source # A copy, since setuptools would pack whatever an earlier build left in build/.
    (cd "$checkout" && tar cf - pyproject.toml README.md toolkit recipes accelerate_configs) | tar xf - -C source
    pip wheel --quiet --no-deps --wheel-dir wheels ./source
    package=$(echo wheels/*.whl)
fi
pip install --quiet --no-compile -c "$checkout/constraints.txt" "$package"

python - "$checkout" <<'PY'
import sys
from importlib.metadata import files
from pathlib import Path

shipped = {str(path) for path in files("accelerate-toolkit")}
tops = {path.split("/")[0] for path in shipped if ".dist-info/" not in path and not path.startswith("..")}
assert tops == {"toolkit"}, tops
wanted = {str(path.relative_to(sys.argv[1])) for path in Path(sys.argv[1], "toolkit").rglob("*.py")}
missing = (wanted | {"toolkit/py.typed"}) - shipped
assert not missing, f"Not installed: {missing}. List their package in pyproject.toml."
PY

toolkit init project
cd project
for folder in recipes accelerate_configs; do
    diff -r -x __pycache__ "$checkout/$folder" $folder
done
accelerate launch recipes/pretrain.py --max_steps 10 --eval.max_rows 16 --output_dir run
toolkit generate run --tokens 5

needs() { # The extra, and a command that must fail by naming it.
    local extra=$1 said
    shift
    if said=$("$@" 2>&1) || [[ $said != *"pip install 'accelerate-toolkit[$extra]'"* || $said == *Traceback* ]]; then
        echo "Without the $extra extra, '$*' said: $said"
        exit 1
    fi
}
echo '{"prompt": "a", "completion": "b"}' >pairs.jsonl
pairs=(--model.name run/model --data.train pairs.jsonl --data.holdout 0)
needs plots toolkit plot run
needs s3 python recipes/pretrain.py --data.train s3://bucket/corpus.txt
needs alerts python recipes/finetune.py "${pairs[@]}" --alerts.urls json://127.0.0.1/
needs lora python recipes/finetune.py "${pairs[@]}" --lora.rank 2
needs qlora python recipes/finetune.py "${pairs[@]}" --lora.rank 2 --model.quantize nf4
needs metrics python recipes/seq2seq.py "${pairs[@]}"

# Each recipe, with only the extras that it names. The released runs' tiny models and data stand in for a user's.
cp -r "$checkout"/tests/released/0.2.0/stored/{base,bert,t5,*.jsonl,*.txt} .
trains() {
    local recipe=$1 folder
    shift
    folder=$(mktemp -d runs.XXXXXX)
    python "recipes/$recipe.py" "$@" --max_steps 2 --output_dir "$folder"
    test -s "$folder/model/model.safetensors"
}
with() { pip install --quiet --no-compile -c "$checkout/constraints.txt" "accelerate-toolkit[$1]"; }
trains finetune --model.name base --data.train chats.jsonl --data.chat_template plain
trains dpo --model.name base --data.train preferences.jsonl
trains classify --model.name bert --data.train labelled.jsonl
trains distill --teacher.name base --student.size 0.7 --data.train text.txt --data.seq_len 16
with metrics
trains seq2seq --model.name t5 --data.train pairs.jsonl
with lora
trains finetune --model.name base --data.train chats.jsonl --data.chat_template plain --lora.rank 2
echo "The $1 install works."
