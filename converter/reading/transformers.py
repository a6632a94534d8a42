"""Convert scikit-learn transformers to steps. To support another, add it to `TRANSFORMERS`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, combinations, combinations_with_replacement, islice
from operator import itemgetter
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, require_indices
from converter.model.steps import (
    Branch,
    Columns,
    Function,
    Lookup,
    Normalize,
    Power,
    Products,
    Project,
    Quantile,
    Rescale,
    Sparse,
    Standardize,
    Step,
)
from converter.model.steps.columns import build_selection
from converter.reading import encoders, selectors
from converter.reading.context import MatrixLayout, PipelineContext, TransformerStub
from converter.reading.dtypes import FLOAT64, emulate_precision, round_to_dtype
from converter.reading.isomaps import ISOMAPS, use_float32_search
from converter.reading.joins import IsomapPlaceholder, contains_placeholder
from converter.reading.registry import EstimatorReader, ReaderTable, UnsupportedClassError
from converter.reading.stubs import (
    ObjectStub,
    get_qualified_name,
    get_type_name,
    resolve_items,
    resolve_value,
    to_floats,
)
from converter.system.containers import make_corruption_error

MAX_STEPS = 256
MAX_POLYNOMIAL_FACTORS = 2**22  # output columns times the degree
UNIONS = ("sklearn.ColumnTransformer", "sklearn.FeatureUnion")
# imbalanced-learn's pipeline applies these only in `fit`.
_SAMPLERS = """ADASYN AllKNN BorderlineSMOTE ClusterCentroids CondensedNearestNeighbour
    EditedNearestNeighbours FunctionSampler InstanceHardnessThreshold KMeansSMOTE NearMiss
    NeighbourhoodCleaningRule OneSidedSelection RandomOverSampler RandomUnderSampler
    RepeatedEditedNearestNeighbours SMOTE SMOTEENN SMOTEN SMOTENC SMOTETomek SVMSMOTE TomekLinks"""


def flatten_estimators(root: Any, context: PipelineContext) -> Iterator[ObjectStub]:
    """Yield the estimators in `root` in order, expanding every class in `CONTAINERS`.

    Raises
    ------
    ModelError
        If a container is invalid, or `context.step_count` exceeds `MAX_STEPS`.
    """
    pending = [root]
    while pending:
        context.step_count += 1
        if context.step_count > MAX_STEPS:  # A pickled pipeline can contain itself.
            raise ModelError(f"the pipeline has over {MAX_STEPS} steps; fit a shorter one")
        step = resolve_value(pending.pop())
        if CONTAINERS.supports_class(step):
            pending += CONTAINERS.read_estimator(step)[::-1]
        elif isinstance(step, ObjectStub):
            yield step
        elif step is not None and not (isinstance(step, str) and step == "passthrough"):
            raise make_corruption_error(f"a step of the pipeline is a {get_type_name(step)}")


def iterate_nested(root: Any, context: PipelineContext) -> Iterator[ObjectStub]:
    """Like `flatten_estimators`, and after each union also yield the estimators in its branches."""
    for estimator in flatten_estimators(root, context):
        yield estimator
        if get_qualified_name(estimator) in UNIONS:
            is_union = estimator.class_name == "FeatureUnion"
            for entry in estimator["transformer_list" if is_union else "transformers_"]:
                if resolve_value(entry[1]) != "drop":
                    yield from iterate_nested(entry[1], context)


def holds_isomap(root: Any) -> bool:
    """Return whether `root` is an Isomap, or a pipeline or a union that contains one."""
    return any(map(ISOMAPS.supports_class, iterate_nested(root, PipelineContext())))


def read_steps(
    transformers: Iterable[ObjectStub], layout: MatrixLayout, context: PipelineContext
) -> tuple[list[Step], MatrixLayout]:
    """Convert consecutive transformers.

    Parameters
    ----------
    transformers
        The stubs, in pipeline order.
    layout
        The input of the first transformer.
    context
        Updated with the categories that the transformers define.

    Returns
    -------
    steps : list of Step
    layout : MatrixLayout
        The output of the last transformer.

    Raises
    ------
    ModelError
        If a transformer is unsupported, or was fitted on another number of columns.
    """
    steps: list[Step] = []
    for transformer in transformers:
        is_isomap = ISOMAPS.supports_class(transformer)
        if not (is_isomap or TRANSFORMERS.supports_class(transformer)):
            remedy = "apply it to the data yourself and fit the rest again"
            raise UnsupportedClassError(
                f"the pipeline's step {transformer.name!r}", remedy, "steps"
            )
        require_width(transformer.class_name, get_fitted_width(transformer), len(layout.sources))
        stub = TransformerStub(
            transformer.name, state=transformer.state, layout=layout, context=context
        )
        for step in _read_branch_isomap(stub) if is_isomap else TRANSFORMERS.read_estimator(stub):
            step.compute_output_width(len(layout.sources))
            if stub.output_dtype is None:
                parts, dtype = emulate_precision(step, layout.dtype)
            else:
                parts, dtype = [step], stub.output_dtype
            is_sparse = isinstance(step, Sparse) or (
                layout.is_sparse
                and not isinstance(step, Columns | IsomapPlaceholder | Lookup | Project)
            )
            layout = MatrixLayout(step.map_source_features(layout.sources), dtype, is_sparse)
            steps += parts
    return steps, layout


def get_fitted_width(transformer: ObjectStub) -> Any:
    """Return the number of columns that `transformer` was fitted on, or None if it is unknown."""
    if transformer.class_name == "SelectFromModel":
        transformer = selectors.get_base_estimator(transformer)
    if "categories_" in transformer:  # Before 1.0 an encoder has no `n_features_in_`.
        return len(transformer["categories_"])
    return transformer.get("n_features_in_")


def require_width(class_name: str, fitted_width: Any, input_width: int) -> None:
    """Raise `ModelError` if `fitted_width` is known and differs from `input_width`."""
    if fitted_width is not None and int(fitted_width) != input_width:
        raise ModelError(
            f"the {class_name} was fitted on {int(fitted_width)} columns, and the step before it "
            f"gives {input_width}; give all the steps or files, in the order in which they were "
            "fitted"
        )


def _read_pipeline(pipeline: ObjectStub) -> list[Any]:
    return list(map(itemgetter(1), pipeline["steps"][:MAX_STEPS]))


def _read_resampling_pipeline(pipeline: ObjectStub) -> list[Any]:
    samplers = [f"imblearn.{name}" for name in _SAMPLERS.split()]
    steps = _read_pipeline(pipeline)
    return [step for step in steps if get_qualified_name(resolve_value(step)) not in samplers]


def _read_branch_isomap(isomap: TransformerStub) -> list[Step]:
    model = ISOMAPS.read_estimator(isomap)
    if isomap.layout.dtype == np.float32 and isomap.package == "sklearn":
        model = use_float32_search(model, isomap.release)
    isomap.context.isomap_count += 1
    isomap.output_dtype = FLOAT64
    return [IsomapPlaceholder(model)]


def _read_best_estimator(search: ObjectStub) -> list[Any]:
    if search.get("refit") is False:
        raise ModelError(f"the {search.class_name} has refit=False, so it holds no model; refit it")
    return [search.get_unresolved("best_estimator_")]


def _build_standardize(center: Floats | None, scale: Floats | None) -> list[Step]:
    if center is None:
        return [] if scale is None else [Standardize(np.zeros_like(scale), scale)]
    return [Standardize(center, np.ones_like(center) if scale is None else scale)]


def _build_standard_scaler(scaler: ObjectStub, layout: MatrixLayout) -> list[Step]:
    # Since 1.8 the statistics are cast to the dtype of a dense input.
    is_cast = layout.dtype == np.float32 and not layout.is_sparse and scaler.release >= (1, 8)
    dtype = layout.dtype if is_cast else FLOAT64
    return _build_standardize(
        round_to_dtype(scaler.get_floats("mean_"), dtype) if scaler["with_mean"] else None,
        round_to_dtype(scaler.get_floats("scale_"), dtype) if scaler["with_std"] else None,
    )


def _read_standard_scaler(scaler: TransformerStub) -> list[Step]:
    return _build_standard_scaler(scaler, scaler.layout)


def _read_robust_scaler(scaler: ObjectStub) -> list[Step]:
    return _build_standardize(
        scaler.get_float64("center_") if scaler["with_centering"] else None,
        scaler.get_float64("scale_") if scaler["with_scaling"] else None,
    )


def _read_min_max_scaler(scaler: ObjectStub) -> list[Step]:
    low, high = scaler.get_float64("feature_range").tolist()
    clip = (low, high) if scaler.get("clip") else None
    return [Rescale(scaler.get_float64("scale_"), scaler.get_float64("min_"), clip)]


def _read_max_abs_scaler(scaler: TransformerStub) -> list[Step]:
    scale = scaler.get_float64("scale_")
    if scaler.layout.is_sparse and scaler.layout.dtype == np.float32:
        # A sparse matrix is multiplied by the reciprocal, which is rounded to float32.
        scale = 1 / round_to_dtype(1 / scale, scaler.layout.dtype)
    steps = _build_standardize(None, scale)
    if scaler.get("clip"):
        steps.append(Rescale(np.ones_like(scale), np.zeros_like(scale), (-1.0, 1.0)))
    return steps


def _read_normalizer(normalizer: ObjectStub) -> list[Step]:
    return [Normalize(normalizer["norm"])]


def _read_pca(pca: TransformerStub) -> list[Step]:
    components, mean = pca.get_floats("components_"), pca.get_floats("mean_")
    if pca.release < (1, 5):  # It centers the query first, so the mean's projection is not rounded.
        mean = mean.astype(np.float64)
    steps: list[Step] = [Project(components, mean)]
    if pca["whiten"]:
        scale = np.sqrt(pca.get_floats("explained_variance_"))
        steps += _build_standardize(None, scale.clip(np.finfo(scale.dtype).eps).astype(np.float64))
    return steps


def _read_truncated_svd(svd: ObjectStub) -> list[Step]:
    components = svd.get_floats("components_")
    return [Project(components, np.zeros(components.shape[1], components.dtype))]


def _read_power_transformer(transformer: TransformerStub) -> list[Step]:
    power = Power(transformer.get_floats("lambdas_"), transformer["method"] == "box-cox")
    if not transformer["standardize"]:
        return [power]
    return [power, *_build_standard_scaler(transformer["_scaler"], transformer.layout)]


def _read_quantile_transformer(transformer: ObjectStub) -> list[Step]:
    # Rounding errors in the fit can leave the quantiles out of order.
    quantiles = np.maximum.accumulate(transformer.get_float64("quantiles_"))
    is_normal = transformer["output_distribution"] == "normal"
    return [Quantile(quantiles, transformer.get_float64("references_"), is_normal)]


def _read_function_transformer(transformer: ObjectStub) -> list[Step]:
    function = transformer["func"]
    if function is None:
        return []
    if transformer["kw_args"]:
        raise ModelError(
            "a FunctionTransformer with kw_args is not supported; apply it to the data yourself "
            "and fit the rest again"
        )
    if function.class_name == "_ufunc_reconstruct":  # before NumPy 1.20
        return [Function(str(function.args[1]))]
    return [Function(function.class_name if function.package == "numpy" else function.name)]


def _read_polynomial_features(stub: TransformerStub) -> list[Step]:
    width, degree = len(stub.layout.sources), stub["degree"]
    low, high = (1, degree) if isinstance(degree, int) else resolve_items(degree)
    combine = combinations if stub["interaction_only"] else combinations_with_replacement
    high = min(high, width) if stub["interaction_only"] else high
    degrees = chain([0] if stub["include_bias"] else [], range(max(low, 1), high + 1))
    all_terms = chain.from_iterable(combine(range(width), count) for count in degrees)
    factor_count = max(high, 1)
    terms = list(islice(all_terms, MAX_POLYNOMIAL_FACTORS // factor_count + 1))
    if len(terms) * factor_count > MAX_POLYNOMIAL_FACTORS:
        raise ModelError(
            f"a PolynomialFeatures of degree {high} on {width} columns has over "
            f"{MAX_POLYNOMIAL_FACTORS:,} factors; fit it again with a lower degree"
        )
    # scikit-learn multiplies from the last factor to the first, which decides the rounding.
    factors = [(width,) * (factor_count - len(term)) + term[::-1] for term in terms]
    return [Products(width, np.array(factors, np.int64).T.copy())]


def _read_column_transformer(stub: TransformerStub) -> list[Step]:
    if "transformers_" in stub and "_transformer_to_input_indices" not in stub:
        raise ModelError("the ColumnTransformer is from before scikit-learn 1.0; fit it again")
    entries = []
    for name, transformer, _ in resolve_items(stub["transformers_"])[: MAX_STEPS + 1]:
        saved_columns = resolve_value(stub["_transformer_to_input_indices"][resolve_value(name)])
        columns = to_floats(saved_columns).astype(np.int64)
        require_indices("a ColumnTransformer's columns", columns, len(stub.layout.sources))
        entries.append((name, transformer, columns))
    steps, _ = _read_branches(stub, entries)
    return [*steps, Sparse()] if stub["sparse_output_"] else steps


def _read_feature_union(stub: TransformerStub) -> list[Step]:
    columns, pairs = np.arange(len(stub.layout.sources)), resolve_items(stub["transformer_list"])
    entries = [(name, transformer, columns) for name, transformer in pairs[: MAX_STEPS + 1]]
    steps, has_sparse_branch = _read_branches(stub, entries)
    return [*steps, Sparse()] if has_sparse_branch else steps


def _read_branches(
    stub: TransformerStub, entries: Iterable[tuple[Any, Any, Indices]]
) -> tuple[list[Step], bool]:
    """Convert a union's named transformers and their columns; also say if any gives sparse rows."""
    sources, branches, dtypes, has_sparse_branch = stub.layout.sources, [], [], False
    for name, transformer, columns in entries:
        name, transformer = resolve_value(name), resolve_value(transformer)
        if transformer == "drop" or not columns.size:
            continue
        steps, layout = read_steps(
            flatten_estimators(transformer, stub.context),
            replace(stub.layout, sources=sources[columns]),
            stub.context,
        )
        dtype = layout.dtype
        if (weight := resolve_value((stub["transformer_weights"] or {}).get(name))) is not None:
            dtype = np.result_type(dtype, weight if isinstance(weight, int) else float(weight))
            width = len(layout.sources)
            scale = np.full(width, round_to_dtype(float(weight), dtype))
            steps += emulate_precision(Rescale(scale, np.zeros(width)), dtype)[0]
        branches.append(Branch(columns, tuple(steps)))
        dtypes.append(dtype)
        has_sparse_branch |= layout.is_sparse
    stub.output_dtype = np.result_type(*dtypes) if dtypes else FLOAT64
    step = Columns(len(sources), tuple(branches))
    if len(branches) == 1 and contains_placeholder(step):  # No features are beside the Isomap.
        return [build_selection(step.width, branches[0].columns), *branches[0].steps], False
    return [step], has_sparse_branch


# Estimators whose inference is exactly that of their members. A reader returns those unresolved.
CONTAINERS = ReaderTable[list[Any]](
    EstimatorReader(
        "Pipeline", _read_pipeline, handled="steps", ignored="memory transform_input verbose"
    ),
    EstimatorReader(
        "Pipeline",
        _read_resampling_pipeline,
        handled="steps",
        ignored="memory transform_input verbose",
        package="imblearn",
    ),
    EstimatorReader(
        "FrozenEstimator", lambda frozen: [frozen.get_unresolved("estimator")], handled="estimator"
    ),
    EstimatorReader(
        "GridSearchCV HalvingGridSearchCV HalvingRandomSearchCV RandomizedSearchCV",
        _read_best_estimator,
        handled="refit",
        ignored="""aggressive_elimination cv error_score estimator factor max_resources
            min_resources n_candidates n_iter n_jobs param_distributions param_grid pre_dispatch
            random_state resource return_train_score scoring verbose""",
    ),
)

TRANSFORMERS = ReaderTable[list[Step]](
    EstimatorReader(
        "ColumnTransformer",
        _read_column_transformer,
        handled="remainder sparse_threshold transformer_weights transformers",
        ignored="force_int_remainder_cols n_jobs verbose verbose_feature_names_out",
    ),
    EstimatorReader(
        "FeatureUnion",
        _read_feature_union,
        handled="transformer_list transformer_weights",
        ignored="n_jobs verbose verbose_feature_names_out",
    ),
    EstimatorReader(
        "PolynomialFeatures",
        _read_polynomial_features,
        handled="degree include_bias interaction_only order",
    ),
    EstimatorReader(
        "FunctionTransformer",
        _read_function_transformer,
        handled="func kw_args",
        ignored="accept_sparse check_inverse feature_names_out inv_kw_args inverse_func validate",
    ),
    EstimatorReader("MaxAbsScaler", _read_max_abs_scaler, handled="clip", ignored="copy"),
    EstimatorReader(
        "MinMaxScaler", _read_min_max_scaler, handled="clip feature_range", ignored="copy"
    ),
    EstimatorReader(
        "Normalizer", _read_normalizer, ignored="copy", choices={"norm": ("l1", "l2", "max")}
    ),
    EstimatorReader(
        "RobustScaler",
        _read_robust_scaler,
        handled="with_centering with_scaling",
        ignored="copy quantile_range unit_variance",
    ),
    EstimatorReader(
        "StandardScaler", _read_standard_scaler, handled="with_mean with_std", ignored="copy"
    ),
    EstimatorReader(
        "PCA",
        _read_pca,
        handled="whiten",
        ignored="""copy iterated_power n_components n_oversamples power_iteration_normalizer
            random_state svd_solver tol""",
    ),
    EstimatorReader(
        "TruncatedSVD",
        _read_truncated_svd,
        ignored="""algorithm n_components n_iter n_oversamples power_iteration_normalizer
            random_state tol""",
    ),
    EstimatorReader(
        "PowerTransformer",
        _read_power_transformer,
        handled="standardize",
        ignored="copy",
        choices={"method": ("yeo-johnson", "box-cox")},
    ),
    EstimatorReader(
        "QuantileTransformer",
        _read_quantile_transformer,
        ignored="copy n_quantiles random_state subsample",
        choices={"ignore_implicit_zeros": (False,), "output_distribution": ("uniform", "normal")},
    ),
    EstimatorReader(
        "SimpleImputer",
        encoders.read_simple_imputer,
        handled="add_indicator keep_empty_features missing_values strategy",
        ignored="copy fill_value verbose",
    ),
    EstimatorReader(
        "OneHotEncoder",
        encoders.read_one_hot_encoder,
        handled="drop dtype max_categories min_frequency sparse sparse_output",
        ignored="categories feature_name_combiner",
        choices={"handle_unknown": ("error", "ignore", "infrequent_if_exist", "warn")},
    ),
    EstimatorReader(
        "OrdinalEncoder",
        encoders.read_ordinal_encoder,
        handled="dtype encoded_missing_value max_categories min_frequency unknown_value",
        ignored="categories",
        choices={"handle_unknown": ("error", "use_encoded_value")},
    ),
    EstimatorReader(
        "TargetEncoder",
        encoders.read_target_encoder,
        ignored="categories cv random_state shuffle smooth target_type",
    ),
    EstimatorReader("VarianceThreshold", selectors.read_variance_threshold, handled="threshold"),
    EstimatorReader(
        "GenericUnivariateSelect SelectFdr SelectFpr SelectFwe SelectKBest SelectPercentile",
        selectors.read_univariate_selector,
        handled=" ".join(selectors.UNIVARIATE_PARAMETERS),
        ignored="score_func",
    ),
    EstimatorReader(
        "SelectFromModel",
        selectors.read_select_from_model,
        handled="estimator max_features norm_order prefit threshold",
        choices={"importance_getter": ("auto",)},
    ),
    EstimatorReader(
        "RFE RFECV SequentialFeatureSelector",
        selectors.read_support_mask,
        ignored="""cv direction estimator importance_getter min_features_to_select
            n_features_to_select n_jobs scoring step tol verbose""",
    ),
)
