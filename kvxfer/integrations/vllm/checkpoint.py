"""A sample of the files that a model was loaded from.

Unlike the weights in memory, these are the same under every kernel and every kind of parallelism.
"""

import logging
from pathlib import Path
from typing import Any

from kvxfer.integrations.vllm.digests import digest, sample_safetensors

log = logging.getLogger(__name__)
# The load formats that read a folder's safetensors files, and nothing else if it has any.
_FORMATS = {"auto", "fastsafetensors", "hf", "instanttensor", "mistral", "runai_streamer"}
_FORMATS |= {"safetensors"}


def sample_checkpoints(config: Any, models: list[Any]) -> dict[str, str]:
    """Return a method and its digest, or nothing unless the files are surely those that were read.

    `models` are vLLM's ModelConfigs. The method names the tensors, as the same weights can be saved
    in many forms, and only like forms can be compared.
    """
    try:
        forms, samples = zip(*(sample_safetensors(_files(config, m)) for m in models), strict=True)
    except (OSError, ValueError) as error:
        log.info("the weights are known only as they are in memory: %s", error)
        return {}
    return {f"checkpoint of the form {digest(forms, 8)}": digest(samples)}


def _files(config: Any, model: Any) -> list[Path]:
    load, folder = config.load_config, Path(model.model).absolute()
    if load.load_format not in _FORMATS:
        raise ValueError(f"they were loaded as {load.load_format}")
    commit = getattr(model.revision, "resolved", None)
    if commit:
        from huggingface_hub import constants, file_download

        repository = file_download.repo_folder_name(repo_id=model.model, repo_type="model")
        folder = Path(load.download_dir or constants.HF_HUB_CACHE, repository, "snapshots", commit)
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise ValueError(f"{folder} has no safetensors files")
    links = [path for path in (folder, *folder.parents, *files) if path.is_symlink()]
    stats = [*map(Path.stat, (folder, *files)), *map(Path.lstat, links)]
    # vLLM's id for this server is the time at which it was configured. A commit never changes.
    if not commit and max(stat.st_ctime_ns for stat in stats) > int(config.instance_id):
        raise ValueError(f"{folder} has changed since the server began to start")
    return files
