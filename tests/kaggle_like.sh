#!/usr/bin/env bash
# The chain test on each Python that is staged, with its sessions in an environment like Kaggle's: the image's versions,
# and the real wheels. The environments take about 6 GB each, and are kept in $KAGGLE_LIKE_ENV.
set -euo pipefail
cd "$(dirname "$0")/.."
images="${KAGGLE_LIKE_ENV:-$PWD/work/kaggle-like}"
both="scikit-learn==1.6.1 scipy==1.16.3 matplotlib==3.10.0 ipykernel==6.17.1 ipython==7.34.0 tqdm papermill"

for version in ${VERSIONS:-3.12 3.13}; do
    case $version in
    3.12) interpreter="${PYTHON312:-python3.12}"
        own="torch==2.10.0 torchaudio==2.10.0 torchvision==0.25.0 timm==1.0.25 numpy==2.0.2 pandas==2.2.2
            soundfile==0.13.1 xgboost-cpu==3.2.0 protobuf==5.29.5" ;;
    3.13) interpreter="${PYTHON313:-python3.13}"
        own="torch==2.11.0 torchaudio==2.11.0 torchvision==0.26.0 timm==1.0.29 numpy==2.1.3 pandas==2.2.3
            soundfile==0.14.0 xgboost-cpu==3.4.1 protobuf==6.33.6 huggingface_hub==1.33.0" ;;
    esac
    [ -x "$images/$version/bin/python" ] || "$interpreter" -m venv "$images/$version"
    python="$(cd "$images/$version" && pwd)/bin/python"
    "$python" -m pip install --quiet --no-compile $own $both
    # The image's onnx is not pinned, and this one does not import with its protobuf.
    [ "$version" != 3.12 ] || "$python" -m pip install --quiet --no-deps onnx==1.24.0
    KITLIB_KAGGLE_PYTHON="$python" "${KITLIB_PYTHON:-.venv/bin/python}" -m pytest tests/kaggle/test_kaggle_chain.py "$@"
done
