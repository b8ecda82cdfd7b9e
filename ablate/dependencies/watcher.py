"""Watches a process for the modules, files and variables that the user's code uses.

Python's audit hook shows `open`, listings and commands. Everything else is wrapped: the loader of source
files, `os.environ`, `os.stat`, and the readers of `native`.
"""

from __future__ import annotations

import _thread
import atexit
import builtins
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType

from ablate.dependencies import contents, native, scope
from ablate.dependencies.callers import LIBRARY, USER, Callers
from ablate.dependencies.commands import Mentions
from ablate.dependencies.journal import Journal
from ablate.dependencies.snapshot import Snapshot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypedDict

    class Settings(TypedDict):
        journal: str
        project: str
        store: str
        variables: str  # the file with the hashes of the variables that the command was given
        snapshot: str | None
        covered: list[str]  # files and folders that are a part of the id already
        began: float


SETTINGS_VARIABLE = "ABLATE_WATCH"
DECLARED_FILES = "ABLATE_FILES"

_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_EXCL

_active: Watcher | None = None


def start(settings: Settings) -> None:
    """Watch this process from now on, and the Python processes that it starts."""
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    os.environ[SETTINGS_VARIABLE] = json.dumps(settings)
    start_in_child()


def start_in_child() -> None:
    global _active
    if SETTINGS_VARIABLE in os.environ and _active is None:
        _active = Watcher(json.loads(os.environ[SETTINGS_VARIABLE]))
        _active.install()
        atexit.register(finish)


def finish() -> None:
    """Complete the journal. Watching goes on."""
    if _active:
        _active.quietly(_active.journal.close)


def stop() -> None:
    """Complete the journal, and add nothing to it from now on."""
    finish()
    if _active:
        _active.is_stopped = True


def note_files(paths: list[str]) -> None:
    """Count files or folders as read, whoever reads them."""
    if _active:
        _active.quietly(_active.on_named, paths, USER)


def note_command(words: list[str]) -> None:
    """Count what a command names that ablate itself runs for the user."""
    if _active:
        is_python = os.path.basename(words[0]).startswith(("python", "torchrun", "accelerate", "deepspeed"))
        _active.quietly(_active.on_command, words, os.getcwd(), is_python)


def journal_folder() -> str | None:
    return _active.settings["journal"] if _active else None


class _Thread(_thread._local):
    busy = False  # the watcher is at work, and must not see itself
    as_text = False  # of the `open` call that is under way
    copying: tuple[Any, ...] = ()  # the names to come, while the whole environment is being copied


class Watcher:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.is_stopped = settings, False
        project, store = settings["project"], settings["store"]
        self.journal = Journal(settings["journal"], project, store)
        self._callers = Callers(project)
        self._snapshot = Snapshot(settings["snapshot"]) if settings["snapshot"] else None
        self._thread = _Thread()
        self._hashes: dict[str, str] | None = None
        self._noted: set[str] = set()  # variables
        self._scope = scope.Scope(project, store, settings["covered"], settings["began"])

    def install(self) -> None:
        self._wrap_loader()
        self._wrap_environment()
        self._wrap_files()
        for name in {**native.READERS, **native.WRITERS}:
            if name in sys.modules:
                self._observe(sys.modules[name])
        if self._snapshot:
            sys.meta_path.append(self._snapshot)
        self._add_audit_hook()

    def quietly(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run a part of the watcher. The user's code must go on whatever happens there.

        A sandbox for generated code, for one, takes functions out of `os`, and forbids writing.
        """
        if self._thread.busy or self.is_stopped:
            return None
        self._thread.busy = True
        try:
            return action(*arguments)
        except (OSError, TypeError, ValueError, AttributeError, RecursionError):
            return None
        finally:
            self._thread.busy = False

    # Code

    def _wrap_loader(self) -> None:
        get_data, get_code = SourceFileLoader.get_data, SourceFileLoader.get_code
        exec_module, open_code = SourceFileLoader.exec_module, io.open_code

        def watched_data(loader: SourceFileLoader, path: str) -> bytes:
            source = self.quietly(self._source, path, loader.name)
            if not os.fspath(path).endswith((".py", ".pyc")):  # as in `pkgutil.get_data`
                self.quietly(self.on_named, [path], USER)
            return get_data(loader, path) if source is None else source

        def watched_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            source = self.quietly(self._source, loader.path, name)
            # Bytecode on disk may be that of another version of the file.
            return get_code(loader, name) if source is None else loader.source_to_code(source, loader.path)

        def watched_exec(loader: SourceFileLoader, module: ModuleType) -> None:
            exec_module(loader, module)
            if module.__name__ in native.READERS or module.__name__ in native.WRITERS:
                self._observe(module)
            elif DECLARED_FILES in vars(module):
                self.quietly(self._on_declared, vars(module)[DECLARED_FILES], loader.path)

        def watched_open_code(path: str) -> Any:
            source = self.quietly(self._source, path, "")
            return open_code(path) if source is None else io.BytesIO(source)

        for name, method in (("get_data", watched_data), ("get_code", watched_code)):
            setattr(SourceFileLoader, name, method)
        SourceFileLoader.exec_module = watched_exec  # type: ignore[method-assign,assignment]
        io.open_code = watched_open_code

    def _source(self, path: str, module: str) -> bytes | None:
        """Return the text to run for a file of the user's, and put it in the journal. Else None."""
        path = _absolute(path)
        is_users = path.endswith(".py") and self._callers.is_users(path, module)
        if not is_users or self._scope.is_temporary(path):
            return None
        source = self._snapshot.read(path) if self._snapshot else None
        if source is None:
            source = contents.read(path)
        else:
            _show_in_tracebacks(path, source)
        as_main = module == "__main__" or sys._getframe(3).f_globals.get("__name__") == "runpy"
        self.journal.code(path, source, as_main)
        return source

    def _run_script(self, path: str) -> None:
        """The interpreter reads a script itself. One that was edited since the snapshot is run from here."""
        source = self.quietly(self._source, path, "__main__")
        if source is not None and source != self.quietly(contents.read, path):
            names = vars(sys.modules["__main__"])
            names["__file__"] = path
            exec(compile(source, path, "exec", dont_inherit=True), names)
            sys.exit()

    def _on_exec(self, frame: FrameType, code: CodeType) -> None:
        """A library may load a module by itself, as pytest does, even from bytecode of its own."""
        if code.co_name == "<module>" and not frame.f_code.co_filename.startswith("<frozen"):
            self._source(code.co_filename, "")

    def _on_declared(self, names: Any, module_path: str) -> None:
        names = [names] if isinstance(names, (str, os.PathLike)) else names
        self.on_named([os.path.join(os.path.dirname(module_path), name) for name in names], USER)

    # Variables

    def _wrap_environment(self) -> None:
        environment: Any = type(os.environ)
        get_item, iterate = environment.__getitem__, environment.__iter__

        def watched_item(mapping: Any, name: Any) -> Any:
            copying = self._thread.copying
            if copying and copying[0] == name:
                self._thread.copying = copying[1:]
            else:
                self._thread.copying = ()
                self.quietly(self._on_variable, name, sys._getframe(1))
            return get_item(mapping, name)

        def watched_names(mapping: Any) -> Iterator[Any]:
            self._thread.copying = names = tuple(iterate(mapping))
            self.quietly(self._on_all_variables, sys._getframe(1))
            return iter(names)

        environment.__getitem__, environment.__iter__ = watched_item, watched_names

    def _on_variable(self, name: Any, frame: FrameType) -> None:
        name = os.fsdecode(name)
        if name in self._noted or not scope.variable_counts(name):
            return
        # Libraries ask for their own switches at every step, from deep in the stack.
        past_libraries = scope.variable_counts(name, by_library=True)
        if self._callers.asking(frame, past_libraries) in (USER, LIBRARY):
            self._note_variable(name)

    def _on_all_variables(self, frame: FrameType) -> None:
        """What becomes of a copy cannot be seen, so the names that its module spells out count."""
        user = self._callers.nearest_of_user(frame)
        if user and self._callers.asking(frame) == USER:
            import re

            path = _absolute(user.f_code.co_filename)
            source = (self._snapshot and self._snapshot.read(path)) or contents.read(path)
            for name in set(re.findall(rb"['\"]([A-Z][A-Z0-9_]{2,})['\"]", source)):
                self._note_variable(f"{name.decode()}*")

    def _note_variable(self, name: str) -> None:
        """The value is the one that the command had, since that is where the next command will look."""
        if self._hashes is None:
            self._hashes = json.loads(contents.read(self.settings["variables"]))
        value = scope.value_of(name, self._hashes)
        if value != scope.KEY and scope.variable_counts(name):
            self.journal.variable(name, value)
        self._noted.add(name)

    # Files

    def _wrap_files(self) -> None:
        def on_open(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            mode = arguments[1] if len(arguments) > 1 else options.get("mode", "r")
            newline = arguments[5] if len(arguments) > 5 else options.get("newline")
            self._thread.as_text = "b" not in str(mode) and newline is None

        def on_stat(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            if arguments and options.get("dir_fd") is None:
                self.quietly(self._on_stat, arguments[0], sys._getframe(2))

        builtins.open = io.open = native.Observed(io.open, on_open)
        stat = native.Observed(os.stat, on_stat)
        for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            functions.add(stat)
        os.stat = stat

    def _add_audit_hook(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "glob.glob/2" if sys.hexversion >= 0x030A0000 else "glob.glob": self._on_glob,
            "pathlib.Path.glob": lambda frame, folder, pattern: self._on_listing(frame, folder, pattern),
            "pathlib.Path.rglob": lambda frame, folder, name: self._on_listing(frame, folder, f"**/{name}"),
            "os.mkdir": self._on_new_folder,
            "os.remove": self._on_write,
            "os.rename": lambda frame, _, target, __, folder: self._on_write(frame, target, folder),
            "tempfile.mkstemp": lambda _, path: self._scope.temporaries.add(_absolute(path)),
            "tempfile.mkdtemp": lambda _, path: self._scope.temporaries.add(_absolute(path)),
            "sqlite3.connect": self._on_database,
            "ctypes.dlopen": lambda frame, name: self._on_native_read(frame, (name,)),
            "exec": self._on_exec,
            "import": lambda frame, _, file, *__: self._on_extension(file),
            "subprocess.Popen": lambda frame, _, words, folder, __: self._on_command(frame, words, folder),
            "os.system": lambda frame, line: self._on_command(frame, line, None),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self.quietly(handlers[event], sys._getframe(0).f_back, *arguments)
            elif event == "cpython.run_file":
                self._run_script(arguments[0])

        sys.addaudithook(hook)

    def _on_open(self, frame: FrameType, file: Any, _: object, flags: int) -> None:
        as_text, self._thread.as_text = self._thread.as_text, False
        self.journal.settle()
        path = self._input(file, frame)
        if path is None or frame.f_code.co_name.startswith("_rmtree"):
            return
        if flags & _WRITES:
            self.journal.wrote(path)
            return
        if flags & os.O_RDWR:
            self.journal.may_write(path)
        self.journal.file(path, as_text)

    def _on_stat(self, file: Any, frame: FrameType) -> None:
        path = self._input(file, frame)
        if path is None:
            return
        # A library that looks at a file is about to read it in compiled code, or has it in its own cache.
        by_library = self._callers.asking(frame) != USER and not path.endswith(".py")
        if by_library and contents.stamp(path) and not contents.is_document(os.path.basename(path)):
            self.journal.file(path)
        elif self._wants_size_or_time(frame) and contents.stamp(path):
            self.journal.file(path, as_text=True)  # its time would differ in each copy of the project
        elif not by_library or path.startswith(self._scope.inside):
            self.journal.exists(path)

    def _wants_size_or_time(self, frame: FrameType) -> bool:
        passes_it_on = frame.f_code.co_name in ("stat", "getsize", "getmtime", "getctime")
        caller = frame.f_back if passes_it_on and frame.f_back else frame
        return self._callers.is_users(caller.f_code.co_filename)

    def _on_listing(self, frame: FrameType, folder: Any, pattern: str | None = None) -> None:
        caller = frame.f_globals.get("__name__", "")
        for_a_glob = caller == "glob" or frame.f_code.co_name in ("_scandir", "_select_from", "scandir")
        if (pattern is None and for_a_glob) or frame.f_code.co_name.startswith("_rmtree"):
            return
        path = self._input("." if folder is None else folder, frame)
        if path and (self._callers.asking(frame) == USER or path.startswith(self._scope.inside)):
            self.journal.listing(path, str(pattern or "*"))

    def _on_glob(
        self, frame: FrameType, pattern: Any, recursive: bool, root: Any = None, _: Any = None
    ) -> None:
        pattern = os.fsdecode(pattern)
        whole = os.path.join(os.fsdecode(root or ""), pattern)
        if self._input(whole, frame):
            self.journal.listing(_absolute(root or "."), pattern if recursive else pattern.replace("**", "*"))

    def _on_write(self, frame: FrameType, file: Any, folder: int = -1) -> None:
        """`folder` is the descriptor that `file` is relative to, as in `shutil.rmtree`."""
        path = self._input(file, frame) if folder == -1 else None
        if path:
            self.journal.wrote(path)

    def _on_new_folder(self, frame: FrameType, file: Any, _: int, folder: int) -> None:
        if not os.path.exists(file):
            self._on_write(frame, file, folder)

    def _on_database(self, frame: FrameType, name: Any) -> None:
        name = os.fsdecode(name)
        file = name[5:].partition("?")[0] if name.startswith("file:") else name
        path = self._input(file, frame) if file not in ("", ":memory:") else None
        if path:
            self.journal.may_write(path)
            self.journal.file(path)

    def _on_extension(self, file: str | None) -> None:
        if file and self._callers.is_users(file):
            self.journal.file(_absolute(file))

    def _on_command(self, frame: FrameType, words: Any, folder: Any) -> None:
        if self._callers.asking(frame) in (USER, LIBRARY):
            words = [words] if isinstance(words, (str, bytes, os.PathLike)) else words
            self.on_command([os.fsdecode(word) for word in words], _absolute(folder or "."))

    def on_command(self, words: list[str], folder: str, is_watched: bool = False) -> None:
        """A file that a command names may be its output, unless the command `is_watched` and so says that."""
        named = Mentions(words, folder)
        for name in named.variables:
            self._note_variable(name)
        for path in named.scripts:
            if self._scope.counts(path, LIBRARY) and self._source(path, "__main__") is None:
                self.journal.file(path, as_text=True)
        for path in named.others:
            if self._scope.counts(path, LIBRARY):
                if not (is_watched and contents.stamp(path)):
                    self.journal.may_write(path)
                if contents.stamp(path):
                    self.journal.file(path)

    def _observe(self, module: ModuleType) -> None:
        def on_read(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            self.quietly(self._on_native_read, sys._getframe(2), (*arguments, *options.values()))

        def on_write(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            for path in _paths_among((*arguments, *options.values()))[:1]:
                self.quietly(self._on_write, sys._getframe(2), path)

        self.quietly(native.observe, module, on_read, on_write)

    def _on_native_read(self, frame: FrameType, arguments: tuple[Any, ...]) -> None:
        paths = _paths_among(arguments)
        if any(mode in ("w", "wb", "a", "ab", "r+", "r+b") for mode in paths[1:]):
            self._on_write(frame, paths[0])
        else:
            self.on_named([path for path in paths if os.path.exists(path)], self._callers.asking(frame))

    def on_named(self, names: list[Any], asker: str) -> None:
        for path in map(_absolute, names):
            if not self._scope.counts(path, asker):
                continue
            if os.path.isdir(path):
                self.journal.listing(path, "**")
            for file in (path, *contents.files_below(path)):
                self.journal.file(file)

    def _input(self, file: Any, frame: FrameType) -> str | None:
        """Return the absolute path of a file that can be an input; None for any other."""
        if isinstance(file, int):
            return None
        path = _absolute(file)
        if not self._scope.counts(path, USER):  # the cheaper test first
            return None
        return path if self._scope.counts(path, self._callers.asking(frame)) else None


def _absolute(file: Any) -> str:
    """Return the absolute path. A link is kept, since it may be pointed elsewhere, unless `..` follows."""
    path = os.fsdecode(file)
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def _paths_among(arguments: tuple[Any, ...]) -> list[Any]:
    flat = (item for value in arguments for item in (value if isinstance(value, (list, tuple)) else [value]))
    return [item for item in flat if isinstance(item, (str, os.PathLike))]


def _show_in_tracebacks(path: str, source: bytes) -> None:
    import linecache

    lines = source.decode(errors="replace").replace("\r\n", "\n").splitlines(keepends=True)
    linecache.cache[path] = (len(source), None, lines, path)
