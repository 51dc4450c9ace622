"""Acting as soon as a program has imported a library, without importing it first."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def once_imported(
    library: str, action: Callable[[], object], *, through: Sequence[str] = ()
) -> Iterator[None]:
    """Run `action` once `library` is loaded, if that is so before the block ends.

    If a module of one of the packages `through` imports the library, wait until that
    module is complete too, so that `action` may use it.
    """
    watcher = _Watcher(library, action, through)
    if library in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        watcher.stop()


class _Watcher:
    """A finder that lets the others find, and follows the loading."""

    def __init__(
        self, library: str, action: Callable[[], object], through: Sequence[str]
    ):
        self._library, self._action, self._through = library, action, through
        self._is_loading = False

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_watched = name == self._library or name.partition(".")[0] in self._through
        if self._is_loading or not is_watched:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        later = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(
            filter(None, (f.find_spec(name, path, target) for f in later)), None
        )
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._is_loading = True
            try:
                loader.exec_module(module)
            finally:
                self._is_loading = False
            if self._library in sys.modules and self in sys.meta_path:
                self.stop()
                self._action()

        loader.exec_module = exec_module
