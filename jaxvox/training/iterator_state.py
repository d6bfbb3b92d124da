"""An iterator state that records which stream it belongs to."""

from typing import Any

import grain

from jaxvox.errors import UsageError


class CheckedIterDataset(grain.IterDataset):  # type: ignore[misc]
    """Grain's own state is only an index, which would restore into any stream.

    Args:
        shuffle_seed: The seed with which `parent` is shuffled.
        identity: The other values that a state must have been saved with.
    """

    def __init__(self, parent: Any, shuffle_seed: int, identity: dict[str, Any]) -> None:
        super().__init__(parent)
        self._shuffle_seed, self._identity = shuffle_seed, identity

    def __iter__(self) -> Any:
        return _CheckedIterator(iter(self._parent), self._shuffle_seed, self._identity)


class _CheckedIterator(grain.DatasetIterator):  # type: ignore[misc]
    def __init__(self, parent: Any, shuffle_seed: int, identity: dict[str, Any]) -> None:
        super().__init__(parent)
        self._shuffle_seed, self._identity = shuffle_seed, identity

    def __next__(self) -> Any:
        return next(self._parent)

    def get_state(self) -> dict[str, Any]:
        return {**self._parent.get_state(), "order": self._shuffle_seed, "stream": self._identity}

    def set_state(self, state: dict[str, Any]) -> None:
        saved = {**state.get("stream", {}), "order": state.get("order")}
        if differences := [
            f"{name}: saved {saved.get(name)}, requested {value}"
            for name, value in {**self._identity, "order": self._shuffle_seed}.items()
            if saved.get(name) != value
        ]:
            raise UsageError(
                f"the iterator state was saved from another stream ({'; '.join(differences)}). "
                "Call `batches` with the same arguments, or restore only the model's weights."
            )
        self._parent.set_state({k: v for k, v in state.items() if k not in ("order", "stream")})
