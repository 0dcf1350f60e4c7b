"""The groups of this process, and what becomes of them when it ends."""

import atexit
import threading
import weakref

from fanfold import _core

_LEAVING_SECONDS = 1


class _Cores(weakref.WeakValueDictionary[int, _core.Group]):
    def __getitem__(self, number: int) -> _core.Group:
        core = self.get(number)
        if core is None:
            raise _core.Error("the group is closed")
        return core


#: By number, which is how compiled code names them.
CORES = _Cores()


@atexit.register
def _end_all() -> None:
    interrupted = _core.end_all()
    for thread in threading.enumerate():
        if thread.ident in interrupted:
            thread.join(_LEAVING_SECONDS)
