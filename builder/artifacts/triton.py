"""Lays an engine out as a model repository of Triton Inference Server."""

import shlex
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.errors import InputError, on_os_error
from trt_fuse.files import made_folder
from trt_fuse.plugins.library import library_path

_VERSION = 1

NOT_FOR_RTX = (
    "Triton can't load a plan from TensorRT-RTX. To serve this repository, write it again with "
    "--backend tensorrt, on the kind of GPU and with the version of TensorRT that the server has."
)


@dataclass(frozen=True)
class TritonModel:
    """Where one model's files go in a repository."""

    repository: Path
    name: str

    @property
    def files(self) -> tuple[Path, Path, Path]:
        """The config, the plan and the plugin library, which a repository's models share."""
        folder = self.repository / self.name
        plan = folder / str(_VERSION) / "model.plan"
        return folder / "config.pbtxt", plan, _library_in(self.repository)

    def folders(self) -> AbstractContextManager[None]:
        """Makes the missing folders, and removes them again if the block leaves them empty."""
        failure = f"Cannot write a Triton repository in {self.repository}"
        with on_os_error(failure, "Choose another folder."):
            self._require_servable_place()
        return made_folder(self.files[1].parent, failure)

    def _require_servable_place(self) -> None:
        if not self.name or self.name.startswith(".") or not self.name.isprintable():
            raise InputError(f"Triton can't name a model {self.name!r}. Choose another name.")
        if "/" in self.name or ";" in str(self.repository.absolute()):
            raise InputError(
                f"Triton can't serve {self.name!r} from {self.repository}: it takes no slash in a "
                "model's name and no semicolon in a library's path. Choose others."
            )
        folder = self.repository / self.name
        versions = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
        if max(versions, default=_VERSION) > _VERSION:
            raise InputError(
                f"{folder} holds version {max(versions)}, which Triton would serve in place of "
                f"the new version {_VERSION}. Remove it, or choose another folder."
            )


def serve_command(repository: Path, version_compatible: bool = False) -> str:
    """Returns the command that serves the repository with the plugins loaded."""
    folder = repository.absolute()
    plugins = f"--backend-config=tensorrt,plugins={_library_in(folder)}"
    # Such a plan holds its own runtime, which Triton runs only if it is told to.
    host_code = ["--backend-config=tensorrt,version-compatible=true"] * version_compatible
    return shlex.join(["tritonserver", f"--model-repository={folder}", plugins, *host_code])


def _library_in(repository: Path) -> Path:
    return repository / library_path().name  # Triton takes only folders for models
