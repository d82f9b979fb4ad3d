"""A leak check for a user-defined Dagster asset, with no study file."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dagster as dg
import narwhals as nw
import numpy as np
import pandas as pd

from backtest_pipeline.auditing.algorithm import AuditResult
from backtest_pipeline.auditing.targets.tables import Table, TableAvailability, audit_tables
from backtest_pipeline.errors import InputError

type Origin = pd.Timestamp | str

_RANGE_START, _RANGE_END = (f"dagster/asset_partition_range_{end}" for end in ("start", "end"))


def leak_check(
    asset: dg.AssetsDefinition,
    raw: Mapping[dg.AssetsDefinition | dg.AssetKey | str, str | Mapping[str, Any]],
    origin: Origin | Callable[[str | None], Origin],
    *,
    via: Sequence[dg.AssetsDefinition] = (),
    blocking: bool = True,
    **options: Any,
) -> dg.AssetChecksDefinition:
    """A check, `no_leakage`, that recomputes `asset` in memory from probed copies of `raw`.

    Args:
        raw: for each raw upstream asset, the column that says when its rows became known, or a
            dict such as `{"time": "hour", "available_after": "2 days"}`.
        origin: the instant of the forecast, or a function from a partition key to it. A run over
            a range of partitions is audited once for each key.
        via: the assets that lie between `raw` and `asset`.
        options: as for `audit`.
    """
    availability = {
        _to_asset_key(name): TableAvailability.parse(
            _format_asset_key(_to_asset_key(name)), raw[name]
        )
        for name in raw
    }
    steps = [*via, asset]
    _check_inputs(steps, set(availability))
    inputs = {f"raw_{number}": key for number, key in enumerate(availability)}
    resources = {key for step in steps for key in _get_resource_keys(step)}

    def no_leakage(context: dg.AssetCheckExecutionContext, **tables: Table) -> dg.AssetCheckResult:
        build_runner = partial(_build_runner, steps, list(availability), context, resources)
        sources = {
            _format_asset_key(key): (tables[name], availability[key])
            for name, key in inputs.items()
        }
        keys = _get_partition_keys(context, steps)
        results = [
            audit_tables(
                build_runner(key, key),
                sources,
                origin(key) if callable(origin) else origin,
                **options,
            )
            for key in keys
        ]
        result = results[0] if len(results) == 1 else AuditResult.from_parts(results)
        if len(keys) > 1 and result.verdict == "clean":
            run_range = build_runner(keys[0], keys[-1])
            range_output = run_range({name: table.copy() for name, (table, _) in sources.items()})
            if not _has_same_numbers(
                range_output, [partition_result.output for partition_result in results]
            ):
                return dg.AssetCheckResult(
                    passed=False,
                    description=f"Each partition from {keys[0]} to {keys[-1]} is clean alone, but "
                    "the run over the range returns other values, which were not audited. Make "
                    "each partition independent of the range, or run one partition at a time.",
                )
        return _to_check_result(result)

    # Dagster reads the inputs from the signature.
    no_leakage.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(parameter_name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for parameter_name in ["context", *inputs]
        ]
    )
    return dg.asset_check(
        asset=asset,
        description="Changing rows that were not known at the origin does not move this asset.",
        additional_ins={name: dg.AssetIn(key) for name, key in inputs.items()},
        required_resource_keys=resources,
        blocking=blocking,
    )(no_leakage)


def _get_partition_keys(
    context: dg.AssetCheckExecutionContext, steps: list[dg.AssetsDefinition]
) -> Sequence[str | None]:
    """Return the partition keys of the run, or `[None]` if it is not partitioned."""
    tags = context.run.tags
    partitions = next((step.partitions_def for step in steps if step.partitions_def), None)
    if partitions is None or _RANGE_START not in tags:
        return [tags.get("dagster/partition", tags.get(_RANGE_END))]
    key_range = dg.PartitionKeyRange(tags[_RANGE_START], tags[_RANGE_END])
    return partitions.get_partition_keys_in_range(key_range)


def _has_same_numbers(first: Any, second: Any) -> bool:
    """Return whether two outputs contain the same numbers, in any order and any nesting."""
    left, right = (np.sort(_collect_numbers(output)) for output in (first, second))
    return len(left) == len(right) and np.allclose(left, right, equal_nan=True)


def _collect_numbers(output: Any) -> np.ndarray:
    if nw.dependencies.is_polars_dataframe(output) or nw.dependencies.is_pyarrow_table(output):
        output = output.to_pandas()
    if isinstance(output, Mapping | pd.DataFrame):
        output = [value for _, value in output.items()]
    if isinstance(output, list | tuple):
        return np.concatenate([np.empty(0), *map(_collect_numbers, output)])
    values = np.asarray(output)
    return values.astype(float).ravel() if values.dtype.kind in "iuf" else np.empty(0)


def _build_runner(
    steps: list[dg.AssetsDefinition],
    source_keys: list[dg.AssetKey],
    context: dg.AssetCheckExecutionContext,
    resource_keys: set[str],
    first_key: str | None,
    last_key: str | None,
) -> Callable[[dict[str, Table]], Any]:
    resources = {key: getattr(context.resources, key) for key in resource_keys}
    configured: Any = context.run.run_config.get("ops", {})
    names = [step.node_def.name for step in steps]
    config = {"ops": {name: configured[name] for name in names if name in configured}}
    partitioning: dict[str, Any] = {}
    if first_key != last_key:
        partitioning["tags"] = {_RANGE_START: first_key, _RANGE_END: last_key}
    elif any(step.partitions_def for step in steps):
        partitioning["partition_key"] = first_key
    bodies = [
        getattr(op.compute_fn, "decorated_fn", None)
        for step in steps
        for op in step.node_def.iterate_op_defs()
    ]

    # `bodies` exposes the user's functions to the audit, so that it finds the caches that the real
    # materialization has just filled.
    def materialize_steps(tables: dict[str, Table], _bodies: list[Any] = bodies) -> Any:
        result = dg.materialize_to_memory(
            [
                *(
                    _build_constant_asset(key, tables[_format_asset_key(key)])
                    for key in source_keys
                ),
                *steps,
            ],
            resources=resources,
            run_config=config,
            **partitioning,
        )
        return result.asset_value(steps[-1].key)

    return materialize_steps


def _build_constant_asset(key: dg.AssetKey, table: Table) -> dg.AssetsDefinition:
    return dg.asset(key=key)(lambda: table)


def _to_check_result(result: AuditResult) -> dg.AssetCheckResult:
    metadata: dict[str, Any] = {
        "verdict": result.verdict,
        "leaking_sources": ", ".join(result.leaking_sources),
        "unused_sources": ", ".join(result.unused_sources),
        "runs": result.runs,
    }
    passed = result.verdict == "clean"
    return dg.AssetCheckResult(passed=passed, description=str(result), metadata=metadata)


def _get_resource_keys(step: dg.AssetsDefinition) -> set[str]:
    """Return the resource keys of `step`, except IO managers, which an in-memory run replaces."""
    return {key for op in step.node_def.iterate_op_defs() for key in op.required_resource_keys}


def _check_inputs(steps: list[dg.AssetsDefinition], source_keys: set[dg.AssetKey]) -> None:
    provided = source_keys | {key for step in steps for key in step.keys}
    needed = {key for step in steps for key in step.dependency_keys}
    for key in sorted(needed - provided):
        raise InputError(
            f'The leak check of "{_format_asset_key(steps[-1].key)}" cannot recompute it without '
            f'"{_format_asset_key(key)}". Add that asset to `raw` if it loads data, or else to '
            "`via`."
        )
    for key in sorted(source_keys - needed):
        raise InputError(
            f'"{_format_asset_key(key)}" is in `raw`, but is not upstream of the checked asset.'
        )


def _to_asset_key(asset: dg.AssetsDefinition | dg.AssetKey | str) -> dg.AssetKey:
    if isinstance(asset, str):
        return dg.AssetKey.from_user_string(asset)
    return asset if isinstance(asset, dg.AssetKey) else asset.key


def _format_asset_key(key: dg.AssetKey) -> str:
    return key.to_user_string()
