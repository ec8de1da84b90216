#!/usr/bin/env bash
# The chain test, with its sessions in an environment like Kaggle's: Python 3.13, the image's versions, and the real
# wheels. The environment takes about 6 GB, and is kept in $KAGGLE_LIKE_ENV.
set -euo pipefail
cd "$(dirname "$0")/.."
image="${KAGGLE_LIKE_ENV:-$PWD/work/kaggle-like}"

[ -x "$image/bin/python" ] || "${PYTHON313:-python3.13}" -m venv "$image"
"$image/bin/python" -m pip install --quiet torch==2.11.0 torchaudio==2.11.0 torchvision==0.26.0 timm==1.0.29 \
    numpy==2.1.3 pandas==2.2.3 scikit-learn==1.6.1 scipy==1.16.3 soundfile xgboost matplotlib tqdm papermill ipykernel
KITLIB_KAGGLE_PYTHON="$(cd "$image" && pwd)/bin/python" .venv/bin/python -m pytest tests/kaggle/test_kaggle_chain.py "$@"
