"""A file from a Hugging Face repository. Nothing is fetched unless a parameter names one."""

import glob
from pathlib import Path

from kitlib.base.errors import KitError
from kitlib.files.storage import relative_name


def download(address: str) -> Path:
    """The file `hf://owner/repository/path`, beside those whose names start like it, such as `model.onnx.data`."""
    from huggingface_hub import constants, snapshot_download  # the offline run does without

    *repository, name = relative_name(address.removeprefix("hf://"), address).split("/", 2)
    # As real files: onnx refuses external data behind the links of the hub's own cache.
    folder = Path(constants.HF_HOME, "kitlib", *repository)
    try:
        snapshot_download("/".join(repository), allow_patterns=glob.escape(name) + "*", local_dir=folder)
    except Exception as error:  # the hub's errors share no other base
        raise KitError(f"{address} cannot be downloaded: {error}") from error
    if not (folder / name).is_file():
        raise KitError(f"{address} does not exist: its repository has no file {name}.")
    return folder / name
