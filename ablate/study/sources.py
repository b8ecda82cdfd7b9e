"""Lets Hydra load `conf/` through the shared reader, and tells that reader what each setting holds."""

import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.reader.yaml_files import Keys, parse_yaml, read_yaml_text
from ablate.spec.schema import expected_type
from ablate.study.folders import yaml_files

# Hydra itself sees it only on the first line.
_PACKAGE_LINE = re.compile(r"(?:[ \t]*(?:#.*|---.*)?\n)*?[ \t]*(#[ \t]*@package\b.*)")


def setting_type(keys: Keys) -> type | None:
    """`keys` may be dotted, and begin with `+` or `~`, as overrides do."""
    return expected_type(Config, ".".join(keys).lstrip("+~").split("."))


class ConfSource(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "ablate"

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path, "Hydra asks only the source that has it"
        text = read_yaml_text(path)
        try:
            header = self._get_header_dict(found[1] if (found := _PACKAGE_LINE.match(text)) else "")
            package = header["package"] or ".".join(Path(config_path).parent.parts)
            above = tuple(part for part in package.split(".") if part not in ("_global_", ""))
            content = parse_yaml(
                text, path, lambda keys: str if keys[:1] == ("defaults",) else setting_type(above + keys)
            )
            if not isinstance(content, dict | list):
                raise UserError(f"{path}: expected `key: value` lines at the top level")
            config = OmegaConf.create(content)
        except (ValueError, OmegaConfBaseException) as error:
            raise UserError(f"{path}: {' '.join(str(error).split())}") from None
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)

    def _file(self, config_path: str) -> Path | None:
        wanted = Path(self.path, config_path.removesuffix(".yaml") + ".yaml")
        return wanted if wanted.is_file() else yaml_files(wanted.parent).get(wanted.stem)


SourcesRegistry.instance().register(ConfSource)
