"""Which table the last scan of a recipe's sources gave, and whether another scan would give the same."""

import json
import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.core.files import write_text
from finetune.core.geometry import Geometry
from finetune.data.buckets import SampleCost
from finetune.data.file_index import FAILURES, SCANS, code_digest, folder_stamp, index_folder, key_of
from finetune.data.table import TABLE_VERSION, Stored, is_whole, table_file

log = logging.getLogger(__name__)

_NOT_SCANNED = {"holdout", "max_skipped", "caption_dropout", "cache_dir", "workers", "frozen"}  # keys of `data`


class LastScan:
    def __init__(
        self, recipe: Recipe, geometry: Geometry, letterboxed: Collection[str], cost: SampleCost | None
    ) -> None:
        self._cache_dir, self._frozen = recipe.cache_dir, recipe.data.frozen
        sources = [Path(os.path.abspath(os.path.expanduser(source.path))) for source in recipe.data.sources]
        # Only a scan asks the Hub whether a dataset has changed.
        self._is_local = all(map(os.path.exists, sources))
        # A scan passes over the run's folder. Where that lies elsewhere, runs that share a cache share the scan too.
        output = Path(os.path.realpath(recipe.output_dir))
        inside = any(output.is_relative_to(os.path.realpath(s if os.path.isdir(s) else s.parent)) for s in sources)
        places = [os.getcwd(), os.path.abspath(self._cache_dir), inside and str(output), *map(str, sources)]
        settings = recipe.data.model_dump(mode="json", exclude=_NOT_SCANNED)
        model = [repr(geometry), sorted(letterboxed), recipe.data.balances_batches and repr(cost)]
        takes_prompts = recipe.objective.student_steps is not None
        name = key_of(TABLE_VERSION, code_digest(), settings, model, takes_prompts, places)
        self._file = index_folder(self._cache_dir, SCANS) / f"{name}.json"
        self._failures = ""

    def table(self) -> Path | None:
        """The table's file, if it still holds."""
        self._failures = folder_stamp(str(index_folder(self._cache_dir, FAILURES)))
        with suppress(OSError, ValueError, KeyError, TypeError):
            last = json.loads(self._file.read_bytes())
            file = table_file(self._cache_dir, last["table"])
            if last["failures"] != self._failures or not is_whole(file):
                return None
            # The promise counts from the first start that made it.
            if self._frozen and last["frozen"]:
                log.info("`data.frozen` is set, so the sources are taken to be as they were at the last scan.")
                return file
            if self._is_local and all(folder_stamp(folder) == stamp for folder, stamp in last["folders"].items()):
                if self._frozen != last["frozen"]:
                    self.record(file, last["folders"])
                return file
        return None

    def record(self, table: Stored, folders: Mapping[str, str] | None) -> None:
        """`folders` has the stamp of each folder that the scan looked at. With None, the next start scans again."""
        with suppress(OSError):  # a folder that cannot be written is reported by the first write that matters
            if folders is None or not isinstance(table, Path):
                self._file.unlink(missing_ok=True)
            else:
                last = {"table": table.stem, "folders": folders, "failures": self._failures, "frozen": self._frozen}
                write_text(self._file, json.dumps(last))
