"""What can be learnt of a model on the hub without downloading its weights."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tegula.errors import CheckpointError
from tegula.quant.checkpoint import Checkpoint, config_in, from_gguf_file
from tegula.quant.files import JSON_LIMIT, parse_json
from tegula.quant.locate import SETTINGS_FILES, Repository, weights_among
from tegula.quant.safetensors_file import choose_shards
from tegula.quant.schemes import layer_names, scheme_of


class Outline(Checkpoint):
    """A folder's config, and the names of its tensors if they are known. It has no shapes or values."""

    def __init__(self, folder: Path, names: set[str], writer: str | None = None) -> None:
        entries: dict[str, Any] = dict.fromkeys(sorted(names))
        super().__init__(folder, entries, config_in(folder), {}, writer)


class _UnavailableError(Exception):
    """The server does not give parts of files."""


class _RemoteFile:
    def __init__(self, repository: Repository, name: str) -> None:
        import huggingface_hub as hub

        self.path = Path(repository.name, name)
        self._url = hub.hf_hub_url(repository.name, name, **repository.given("revision"))
        self._headers = hub.utils.build_hf_headers(  # type: ignore[attr-defined]
            **repository.given("token")
        )
        self.size = 0
        self.start = self._get(0, 8)

    def _get(self, offset: int, count: int) -> bytes:
        import huggingface_hub as hub

        headers = self._headers | {
            "Range": f"bytes={offset}-{offset + count - 1}",
            "Accept-Encoding": "identity",
        }
        try:
            # As a stream, so that a server which ignores the range does not send the whole file.
            with hub.get_session().stream(
                "GET",
                self._url,
                headers=headers,
                follow_redirects=True,
                timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response:
                if response.status_code == 206 and len(data := response.read()) == count:
                    self.size = int(response.headers["Content-Range"].rpartition("/")[2])
                    return bytes(data)
        except Exception as error:  # The client's errors have no common base.
            raise _UnavailableError from error
        raise _UnavailableError

    def read_into(self, buffer: memoryview, offset: int, what: str) -> None:
        buffer[:] = self._get(offset, len(buffer))

    def safetensors_header(self) -> dict[str, Any]:
        """The safetensors library opens only local files, and the hub's client may fetch a whole one."""
        if (length := int.from_bytes(self.start, "little")) > min(self.size - 8, JSON_LIMIT):
            raise CheckpointError(f"{self.path} is damaged: its header claims {length} bytes")
        return parse_json(self._get(8, length), f"the header of {self.path}")


def previews(repository: Repository) -> Iterator[Checkpoint]:
    """Ever fuller views of the checkpoint: its config, then its headers, as far as the server gives them."""
    if repository.cached:
        return
    try:
        if name := repository.chosen_gguf():
            root = Path(repository.name)
            yield from_gguf_file(
                root / name, lambda x: _RemoteFile(repository, x.relative_to(root).as_posix())
            )
        elif "config.json" in repository.files:
            config = config_in(folder := repository.fetch(*SETTINGS_FILES))
            yield Outline(folder, set())
            scheme_of(config, folder / "config.json")
            header: dict[str, Any] = {}
            for shard in choose_shards(folder, config, weights_among(repository.files))[0]:
                header |= _RemoteFile(repository, shard).safetensors_header()
            metadata = header.pop("__metadata__", None)
            yield Outline(
                folder, layer_names(header), metadata.get("format") if isinstance(metadata, dict) else None
            )
    except _UnavailableError:
        return  # The download says what is wrong, and its files are checked in any case.
