"""Readers of imputers and encoders, the transformers that accept strings."""

from dataclasses import replace
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Indices
from converter.model.info import UNKNOWN_CATEGORY
from converter.model.steps import Impute, Lookup, OneHot, Select, Sparse, Step
from converter.model.steps.columns import build_selection
from converter.reading.context import TransformerStub, is_nan, make_mixed_types_error
from converter.reading.dtypes import FLOAT64, read_dtype, round_to_dtype
from converter.reading.stubs import (
    ObjectStub,
    get_type_name,
    resolve_items,
    resolve_value,
    to_floats,
)


def read_simple_imputer(imputer: TransformerStub) -> list[Step]:
    """Convert a `SimpleImputer`, which also drops the columns that were empty in the fit."""
    statistics, context = imputer["statistics_"], imputer.context
    if isinstance(statistics, list):
        statistics = resolve_items(statistics)
        for feature, statistic in zip(imputer.layout.sources.tolist(), statistics, strict=False):
            context.register_missing_marker(feature, imputer["missing_values"])
            if statistic is None:
                context.register_missing_marker(feature, None)
        statistics = [
            context.register_fill_value(value) if isinstance(value, str) else value
            for value in map(_normalize_category, statistics)
        ]
    fill_values = to_floats(statistics).astype(np.float64)
    is_observed = ~np.isnan(fill_values)
    is_constant = imputer["strategy"] == "constant"
    if not is_observed.all() and (
        imputer.get("keep_empty_features") or (is_constant and imputer.release < (1, 8))
    ):
        raise ModelError(
            "a SimpleImputer that fills a column with NaN is not supported; "
            "fit it again with another fill_value"
        )
    fill_values[~is_observed] = 0
    # Since 1.8 the statistics are cast to the dtype of the training data.
    if isinstance(dtype := imputer.get("_fill_dtype"), np.dtype) and dtype.kind in "iuf":
        fill_values = round_to_dtype(fill_values, dtype)
    if (dtype := imputer.layout.dtype) != FLOAT64:
        keeps_dtype = dtype.kind == "f" or is_constant or imputer["strategy"] == "most_frequent"
        imputer.output_dtype = dtype if keeps_dtype else FLOAT64
        fill_values = round_to_dtype(fill_values, imputer.output_dtype)
    indicator_columns = np.empty(0, np.int64)
    if imputer["add_indicator"]:
        indicator_columns = to_floats(imputer["indicator_"]["features_"]).astype(np.int64)
    sentinel, *aliases = _read_sentinels(imputer)
    steps: list[Step] = [Impute(sentinel, fill_values, indicator_columns, tuple(aliases))]
    if not is_observed.all():
        steps.append(Select(np.concatenate([is_observed, np.ones(len(indicator_columns), bool)])))
    return steps


def read_ordinal_encoder(encoder: TransformerStub) -> list[Step]:
    """Convert an `OrdinalEncoder`. It treats None as an ordinary category, and NaN as missing."""
    encoder.output_dtype = dtype = read_dtype(encoder)
    allows_unknown = encoder.get("handle_unknown") == "use_encoded_value"
    unknown_code = np.nan
    if allows_unknown:
        unknown_code = float(round_to_dtype(float(encoder["unknown_value"]), dtype))
    missing_code = float(encoder.get("encoded_missing_value", np.nan))
    column_codes = []
    for column, categories in enumerate(resolve_items(encoder["categories_"])):
        codes = _compute_codes(encoder, column, len(categories)).astype(np.float64)
        codes[[is_nan(category) for category in resolve_items(categories)]] = missing_code
        column_codes.append((round_to_dtype(codes, dtype), unknown_code))
    return [_build_lookup(encoder, column_codes, allows_unknown)]


def read_one_hot_encoder(encoder: TransformerStub) -> list[Step]:
    """Convert a `OneHotEncoder` to a lookup of each category's output column and its expansion."""
    encoder.output_dtype = read_dtype(encoder)
    handle_unknown, column_codes, sizes = encoder["handle_unknown"], [], []
    # Before 1.8, "warn" encodes an unknown category as zeros, contrary to its documentation.
    unknown_is_infrequent = handle_unknown == "infrequent_if_exist" or (
        handle_unknown == "warn" and encoder.release >= (1, 8)
    )
    drop_indices = encoder.get("_drop_idx_after_grouping", encoder["drop_idx_"])
    for column, categories in enumerate(resolve_items(encoder["categories_"])):
        # The last code is that of an unknown value. Infrequent categories share the highest code.
        codes = np.append(_compute_codes(encoder, column, len(categories)), UNKNOWN_CATEGORY)
        if unknown_is_infrequent and _get_infrequent_mapping(encoder, column) is not None:
            codes[-1] = codes.max()
        dropped = None if drop_indices is None else resolve_value(drop_indices[column])
        if dropped is not None:
            codes = np.where(codes == dropped, UNKNOWN_CATEGORY, codes - (codes > dropped))
        sizes.append(codes.max() + 1)
        column_codes.append((codes[:-1], np.nan if handle_unknown == "error" else float(codes[-1])))
    lookup = _build_lookup(encoder, column_codes, handle_unknown != "error")
    steps = [lookup, OneHot(np.array(sizes, np.int64))]
    return [*steps, Sparse()] if encoder.get("sparse_output", encoder.get("sparse")) else steps


def read_target_encoder(encoder: TransformerStub) -> list[Step]:
    """Convert a `TargetEncoder`. For a multiclass target, each feature has a column per class."""
    encoder.output_dtype = FLOAT64
    means, sources = encoder.get_float64("target_mean_").ravel(), encoder.layout.sources
    encodings, categories = resolve_items(encoder["encodings_"]), encoder["categories_"]
    column_codes = [
        (to_floats(codes), float(means[index % len(means)]))
        for index, codes in enumerate(encodings)
    ]
    columns = np.arange(len(encodings)) // len(means)
    repeated = replace(
        encoder,
        state={"categories_": [categories[column] for column in columns]},
        layout=replace(encoder.layout, sources=sources[columns]),
    )
    lookup = _build_lookup(repeated, column_codes, allows_unknown=True)
    return [lookup] if len(means) == 1 else [build_selection(len(sources), columns), lookup]


def _read_sentinels(imputer: TransformerStub) -> list[float]:
    """Return the values that count as missing. scikit-learn compares in the query's dtype."""
    sentinel = _normalize_category(imputer["missing_values"])
    features = imputer.layout.sources.tolist()
    if isinstance(sentinel, str):
        # The sentinel must get code 0 in every column.
        if any(imputer.context.register_category(feature, sentinel) for feature in features):
            raise make_mixed_types_error()
        return [0.0]
    if np.isnan(sentinel):
        return [sentinel]
    imputer.context.sentinel_features.update(features)
    dtype = imputer.get("_fit_dtype") or getattr(imputer["statistics_"], "dtype", None)
    if dtype not in (np.float16, np.float32) and float(str(np.float32(sentinel))) == sentinel:
        dtype = np.dtype(np.float32)  # It survives a round trip through a float32 query.
    return _list_equivalent_values(sentinel, dtype)


def _list_equivalent_values(value: float, dtype: object) -> list[float]:
    """List the float64 forms of `value`: in float32, -99.9 is -99.90000152587891."""
    if not isinstance(dtype, np.dtype) or dtype.kind != "f" or dtype.itemsize >= 8:
        return [value]
    rounded = dtype.type(value)
    return list(dict.fromkeys([value, float(rounded), float(str(rounded))]))


def _normalize_category(value: Any) -> str | float:
    """Convert a category or a statistic to a string or a float. None and `pd.NA` become NaN."""
    if value is None or (isinstance(value, ObjectStub) and value.class_name in ("NA", "NAType")):
        return np.nan
    if not isinstance(value, str | int | float):
        raise ModelError(
            f"an imputer or an encoder holds a {get_type_name(value)}; "
            "convert that column to text or numbers, and fit again"
        )
    if isinstance(value, int) and value != float(value):
        raise ModelError(
            f"an imputer or an encoder holds {value}, which has too many digits for a float64; "
            "convert that column to text, and fit again"
        )
    return value if isinstance(value, str) else float(value)


def _get_infrequent_mapping(encoder: ObjectStub, column: int) -> Any:
    if not encoder.get("_infrequent_enabled"):
        return None
    return resolve_value(encoder["_default_to_infrequent_mappings"][column])


def _compute_codes(encoder: ObjectStub, column: int, category_count: int) -> Indices:
    """Return the code of each category of `column`, with the infrequent ones merged."""
    codes = np.arange(category_count)
    if (mapping := _get_infrequent_mapping(encoder, column)) is not None:
        codes[: len(mapping)] = to_floats(mapping)
    return codes


def _build_lookup(
    encoder: TransformerStub, column_codes: list[tuple[Any, float]], allows_unknown: bool
) -> Lookup:
    """`column_codes` has, for each column, the categories' codes and the code of unknown values."""
    context, tables, missing_codes, allows_missing = encoder.context, [], [], []
    features = encoder.layout.sources.tolist()
    for feature, categories, (codes, unknown_code) in zip(
        features, resolve_items(encoder["categories_"]), column_codes, strict=True
    ):
        table: dict[float, float] = {}
        missing_code, is_text = None, False
        for value, code in zip(resolve_items(categories), codes, strict=True):
            context.register_missing_marker(feature, value)
            if isinstance(category := _normalize_category(value), str):
                is_text, table[context.register_category(feature, category)] = True, code
                if category in context.fill_codes:
                    table[context.fill_codes[category]] = code
            elif np.isnan(category):
                missing_code = code
            else:
                dtype = getattr(categories, "dtype", None)
                table |= dict.fromkeys(_list_equivalent_values(category, dtype), code)
        if is_text:
            context.allows_unknown[feature] = allows_unknown and context.allows_unknown.get(
                feature, True
            )
        elif not allows_unknown:
            context.allowed_numbers[feature] = tuple(sorted(table))
        tables.append(sorted(table.items()) or [(0.0, unknown_code)])
        missing_codes.append(unknown_code if missing_code is None else missing_code)
        allows_missing.append(allows_unknown or missing_code is not None)
    values, codes = np.concatenate(tables, dtype=np.float64).T.copy()
    return Lookup(
        sizes=np.array([len(table) for table in tables]),
        categories=values,
        codes=codes,
        missing=np.array(missing_codes, np.float64),
        unknown=np.array([unknown_code for _, unknown_code in column_codes]),
        allows_missing=np.array(allows_missing),
    )
