"""The changes that an audit makes to a source.

A probe adds, removes or changes rows with `available_at >= origin`, and leaves the known rows,
their order and the dtypes as they are. A positive control changes the known rows.
"""

from dataclasses import dataclass
from zlib import crc32

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.probes.frames import is_time, take_rows, to_ordinals, with_columns
from backtest_pipeline.auditing.probes.perturbation import perturb_column
from backtest_pipeline.auditing.probes.source_structure import SourceStructure
from backtest_pipeline.auditing.probes.synthetic_rows import ROW_KINDS, ExtendedRows, Timeline
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT

_CONTROLS = ("mirrored", "raised", "thinned", "shuffled")


@dataclass(frozen=True)
class Probe:
    """One change to one source. The fields after `kind` weaken it, or narrow it to find a cause."""

    kind: str  # delete, high, low, blank; none; or one of _CONTROLS
    in_range: bool = False  # keep values within the observed range
    new_keys: bool = True
    new_versions: bool = True
    rows: str | None = None  # one of ROW_KINDS
    columns: tuple[str, ...] | None = None
    latest_period_count: int = 0  # also perturb the known rows of this many latest periods
    delayed: bool = False  # rows published exactly at the origin are published a day later


class ProbedSource:
    """Builds the probed frames of one source at one origin, without modifying the source."""

    def __init__(
        self,
        name: str,
        structure: SourceStructure,
        origin: pd.Timestamp,
        *,
        unrevised: bool,
        seed: int,
    ) -> None:
        self.frame, self.unrevised, self._ranges = structure.frame, unrevised, structure.ranges
        self.timeline, self.columns = Timeline(structure, origin), list(structure.ranges)
        self._seed = [seed, crc32(name.encode())]
        self._layouts: dict[tuple[bool, bool], ExtendedRows] = {}

    def apply_probe(self, probe: Probe) -> pd.DataFrame:
        """Return the probed frame, or the source itself if `probe` has nothing to change."""
        frame = self.frame if probe.kind == "none" else self._build_probed_frame(probe)
        if probe.latest_period_count:
            rows = self.timeline.find_latest_known_rows(frame, probe.latest_period_count)
            frame = self._perturb_rows(frame, rows, "mirrored", False, None)
        return self.timeline.delay_origin_rows(frame) if probe.delayed else frame

    def _build_probed_frame(self, probe: Probe) -> pd.DataFrame:
        if probe.kind in _CONTROLS:
            return self._apply_control(probe.kind, probe.columns)
        layout, selected = self.select_rows(probe)
        if not selected.any():
            return self.frame
        if probe.kind == "delete":
            return self._drop_rows(selected)
        rows = layout.future_rows if probe.rows is None else np.flatnonzero(selected)
        frame = self._perturb_rows(layout.frame, rows, probe.kind, probe.in_range, probe.columns)
        if probe.rows is None:
            return frame
        keep = np.ones(len(frame), bool)
        keep[layout.synthetic_rows] = selected[layout.synthetic_rows]
        return take_rows(frame, keep)

    def select_rows(self, probe: Probe) -> tuple[ExtendedRows, np.ndarray]:
        """Return the rows that a probe of the future starts from, and a mask of those that it
        changes.
        """
        adds_rows = probe.kind != "delete"
        layout_key = (
            adds_rows and probe.new_versions and not self.unrevised,
            adds_rows and probe.new_keys,
        )
        if layout_key not in self._layouts:
            versions, keys = layout_key
            self._layouts[layout_key] = self.timeline.add_synthetic_rows(
                versions=versions, periods=keys and not self.unrevised, series=keys
            )
        layout = self._layouts[layout_key]
        if probe.rows is None:
            return layout, layout.future
        return layout, self.timeline.classify_rows(layout) == ROW_KINDS.index(probe.rows)

    def _apply_control(self, kind: str, column_names: tuple[str, ...] | None) -> pd.DataFrame:
        known = ~self.timeline.future
        if not known.any():
            return self.frame
        if kind == "shuffled":
            return take_rows(self.frame, np.random.default_rng(self._seed).permutation(len(known)))
        if kind == "thinned":
            return self._drop_rows(
                known & (np.random.default_rng(self._seed).random(len(known)) < 0.5)
            )
        if not self.columns:  # A list of holidays, for example: only its rows carry information.
            return self._drop_rows(known)
        kind = "high" if kind == "raised" else kind
        return self._perturb_rows(self.frame, np.flatnonzero(known), kind, False, column_names)

    def _perturb_rows(
        self,
        frame: pd.DataFrame,
        rows: np.ndarray,
        kind: str,
        in_range: bool,
        column_names: tuple[str, ...] | None,
    ) -> pd.DataFrame:
        columns = {}
        for number, name in enumerate(self.columns):
            if column_names is None or name in column_names:
                generator = np.random.default_rng([*self._seed, number, crc32(kind.encode())])
                is_deterministic = kind == "mirrored" and frame[name].dtype.kind in "iuf"
                draws = generator.random(0 if is_deterministic else len(rows), dtype=np.float32)
                columns[name] = perturb_column(
                    frame[name], self._ranges[name], rows, kind, in_range, draws
                )
        return with_columns(frame, columns)

    def _drop_rows(self, dropped: np.ndarray) -> pd.DataFrame:
        """Return the other rows, without the categories that only the dropped rows used."""
        frame = take_rows(self.frame, ~dropped)
        for name in (name for name, dtype in frame.dtypes.items() if dtype == "category"):
            before, after = (
                _find_used_categories(table[name].array) for table in (self.frame, frame)
            )
            if (unused := before & ~after).any():
                frame[name] = frame[name].cat.remove_categories(frame[name].cat.categories[unused])
        return frame


def _find_used_categories(labels: pd.Categorical) -> np.ndarray:
    codes = labels.codes
    used = np.zeros(len(labels.categories) + 1, bool)  # The last element collects the nulls.
    used[codes[:1]] = used[codes[1:][codes[1:] != codes[:-1]]] = True
    return used[:-1]


def build_source_structure(
    name: str, frame: pd.DataFrame, keys: list[str] | None, origin: pd.Timestamp
) -> SourceStructure:
    """Validate a caller's `frame` and return its structure. `keys` are inferred if None."""
    _validate_frame(name, frame, keys or [], origin)
    return SourceStructure(frame, _infer_keys(frame) if keys is None else keys)


def _infer_keys(frame: pd.DataFrame) -> list[str]:
    """Return the text columns and the first time column. A wrong choice only alters future rows."""
    text = [name for name in frame if frame[name].dtype.kind in "OU" and _is_hashable(frame[name])]
    times = [name for name in frame if name != AVAILABLE_AT and is_time(frame[name])]
    availability_aliases = SourceStructure(frame, []).availability_aliases
    return [*text, *sorted(times, key=lambda name: name in availability_aliases)[:1]]


def _is_hashable(column: pd.Series) -> bool:
    return column.dtype != object or bool(column.map(pd.api.types.is_scalar).all())


def _validate_frame(name: str, frame: pd.DataFrame, keys: list[str], origin: pd.Timestamp) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f'Source "{name}" is a {type(frame).__name__}. Pass a pandas DataFrame.')
    if not frame.columns.is_unique:
        raise InputError(f'Source "{name}" has two columns of one name. Rename one of them.')
    for column in [AVAILABLE_AT, *keys]:
        if column not in frame:
            raise InputError(
                f'Source "{name}" has no column "{column}". Its columns are '
                f"{', '.join(map(str, frame))}.{suggest_closest(column, frame)}"
            )
    available_at = frame[AVAILABLE_AT]
    if not is_time(available_at):
        raise InputError(
            f'Source "{name}": {AVAILABLE_AT} holds {available_at.dtype}. Convert it with '
            "pd.to_datetime."
        )
    if to_ordinals(available_at).min(initial=0) == pd.NaT.value:
        raise InputError(
            f'Source "{name}": {AVAILABLE_AT} is empty in {available_at.isna().sum()} rows. '
            "State when they became known, or drop them."
        )
    if available_at.dt.tz is not None and origin.tz is None:
        raise InputError(
            f'Source "{name}": {AVAILABLE_AT} has a time zone and the origin has none. '
            f'Give it one: pd.Timestamp("{origin}", tz="{available_at.dt.tz}").'
        )
