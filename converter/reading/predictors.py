"""Convert scikit-learn predictors to `Predictor`. To support another, add it to `PREDICTORS`."""

from dataclasses import replace
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, require_array, require_indices, to_dense
from converter.model.info import Prediction
from converter.model.predictors import (
    DecisionFunction,
    Gaussians,
    Link,
    NeighborVote,
    Network,
    Predictor,
    SupportVectors,
)
from converter.model.scores import Activation, Chain, build_affine, chain_functions
from converter.model.steps import Function, Rescale
from converter.reading import trees
from converter.reading.isomaps import SEARCH_PARAMETERS, read_search
from converter.reading.registry import EstimatorReader, ReaderTable
from converter.reading.stubs import (
    ObjectStub,
    format_value,
    get_type_name,
    resolve_items,
    resolve_value,
    to_floats,
)

_MINKOWSKI_ORDERS = {
    **dict.fromkeys(["euclidean", "l2"], 2),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], 1),
    "chebyshev": np.inf,
}
_MAX_LAYERS = 64


def describe_classifier(model: ObjectStub, has_probabilities: bool = False) -> Prediction:
    """Describe a classifier by its `classes_`.

    Raises
    ------
    ModelError
        If it predicts several labels for each row, or the labels have an unsupported type.
    """
    return Prediction(
        task="classification",
        estimator=model.class_name,
        classes=_read_classes(model),
        has_probabilities=has_probabilities,
    )


def read_decision_function(
    model: ObjectStub, function: DecisionFunction
) -> DecisionFunction | None:
    """Return `model.decision_function` if it has that method. `function` gives its scores."""
    name = model.class_name
    if model.get("multi_class") == "multinomial":
        return _read_coefficients(model)
    if name == "GradientBoostingClassifier" and model["loss"] == "exponential":
        return chain_functions(function, build_affine(0.5))
    if name == "LGBMClassifier":  # LightGBM 4.7 added both the method and this attribute.
        raw_scores = function.members[0] if isinstance(function, Chain) else function
        return raw_scores if "_fitted_with_feature_names" in model else None
    has_method = "coef_" in model or name.endswith(("BoostingClassifier", "DiscriminantAnalysis"))
    return function if has_method else None


def _build_classifier(
    model: ObjectStub, function: DecisionFunction, link: Link | None
) -> Predictor:
    """`link` is None for a classifier without probabilities."""
    return Predictor(describe_classifier(model, link is not None), function, link or "identity")


def _build_regressor(
    model: ObjectStub,
    function: DecisionFunction,
    n_targets: int | None = None,
    link: Link = "identity",
) -> Predictor:
    """`n_targets` is None where `predict` returns a one-dimensional array."""
    description = Prediction(task="regression", estimator=model.class_name, n_targets=n_targets)
    return Predictor(description, function, link)


def _build_clusterer(model: ObjectStub, function: DecisionFunction, n_clusters: int) -> Predictor:
    description = Prediction(
        task="clustering",
        estimator=model.class_name,
        classes=tuple(range(n_clusters)),
        has_probabilities=isinstance(function, Gaussians),
    )
    return Predictor(description, function)


def _read_classes(model: ObjectStub) -> tuple[Any, ...]:
    binarizer = model.get("_label_binarizer", model.get("label_binarizer_"))
    owner = model if "classes_" in model or not binarizer else binarizer
    classes = resolve_items(owner["classes_"])
    if isinstance(classes[0], list | np.ndarray) or (
        binarizer and binarizer["y_type_"].startswith("multilabel")
    ):
        raise ModelError(
            f"the {model.class_name} predicts several labels at once, which is not supported; "
            "fit a pipeline for each label"
        )
    label_type = type(classes[0])
    if label_type not in (bool, int, float, str) or set(map(type, classes)) != {label_type}:
        raise ModelError(
            f"the {model.class_name} has labels of type {get_type_name(classes[-1])}, or of mixed "
            "types; fit it on text, integers or booleans"
        )
    if label_type is str:
        return tuple(label.encode().decode() for label in classes)
    require_array("the list of classes", np.array(classes), None, kinds="bif")
    return tuple(classes)


def _count_targets(model: ObjectStub) -> int | None:
    return int(model["n_outputs_"]) if model["n_outputs_"] > 1 else None


def _build_affine(weights: Floats, bias: Floats) -> Network:
    weights = np.atleast_2d(weights).T.copy()
    return Network(((weights, bias.ravel() + np.zeros(weights.shape[1])),))


def _read_matrix(model: ObjectStub, attribute: str) -> Floats:
    """Return a dense float64 copy of `attribute`, which is sparse after a fit on sparse data."""
    matrix = model[attribute]
    return np.array(to_dense(matrix if hasattr(matrix, "toarray") else to_floats(matrix)))


def _read_coefficients(model: ObjectStub, factor: float = 1) -> Network:
    weights = _read_matrix(model, "coef_")
    return _build_affine(factor * weights, factor * model.get_float64("intercept_"))


def _read_linear_regressor(model: ObjectStub, link: Link = "identity") -> Predictor:
    n_targets = model["coef_"].shape[0] if model["coef_"].ndim == 2 else None
    return _build_regressor(model, _read_coefficients(model), n_targets, link)


def _read_linear_classifier(model: ObjectStub, link: Link | None = None) -> Predictor:
    return _build_classifier(model, _read_coefficients(model), link)


def _read_one_vs_rest(model: ObjectStub) -> Predictor:
    is_multiclass = len(model["classes_"]) > 2
    return _read_linear_classifier(model, "one_vs_rest" if is_multiclass else "softmax")


def _read_sgd_classifier(model: ObjectStub) -> Predictor:
    if model["loss"] == "modified_huber":
        function, count = _read_coefficients(model), len(model["intercept_"])
        halves = np.full(count, 0.5)
        last = Activation("normalize_or_uniform") if count > 1 else build_affine([[-1, 1]], [1, 0])
        probabilities = chain_functions(function, Rescale(halves, halves, (0.0, 1.0)), last)
        return Predictor(describe_classifier(model, True), function, probabilities=probabilities)
    is_logistic = model["loss"] in ("log", "log_loss")
    return _read_one_vs_rest(model) if is_logistic else _read_linear_classifier(model)


def _read_logistic_regression(model: ObjectStub) -> Predictor:
    if model.release >= (1, 8):  # which removed `multi_class`
        return _read_linear_classifier(model, "softmax")
    if model["multi_class"] == "multinomial":
        # With two classes the scores are (-z, z), which equals a sigmoid of 2z.
        factor = 2 if len(model["classes_"]) == 2 else 1
        return _build_classifier(model, _read_coefficients(model, factor), "softmax")
    is_binary_solver = model["solver"] == "liblinear" or (
        model["solver"] == "newton-cholesky" and model.release < (1, 6)
    )
    if model["multi_class"] == "ovr" or is_binary_solver:
        return _read_one_vs_rest(model)
    return _read_linear_classifier(model, "softmax")


def _read_k_means(model: ObjectStub) -> Predictor:
    """The nearest center `c` has the highest `x @ c - |c|**2 / 2`."""
    centers = model.get_float64("cluster_centers_")
    function = _build_affine(centers, np.square(centers).sum(axis=1) / -2)
    return _build_clusterer(model, function, len(centers))


def _read_mlp(model: ObjectStub) -> Predictor:
    if len(model["coefs_"]) > _MAX_LAYERS:
        raise ModelError(
            f"the {model.class_name} has over {_MAX_LAYERS} layers; fit a shallower one"
        )
    weights, biases = (
        [to_dense(to_floats(array)) for array in resolve_items(model[name])]
        for name in ("coefs_", "intercepts_")
    )
    network = Network(tuple(zip(weights, biases, strict=True)), str(model["activation"]))
    if model.class_name == "MLPClassifier":
        return _build_classifier(model, network, "softmax")
    link: Link = "exp" if model["out_activation_"] == "exp" else "identity"
    return _build_regressor(model, network, _count_targets(model), link)


def _read_svm(model: ObjectStub) -> Predictor:
    is_classifier, kernel = model.class_name.endswith("SVC"), model["kernel"]
    vectors = _read_matrix(model, "support_vectors_")
    coefficients, intercepts = _read_matrix(model, "_dual_coef_"), model.get_float64("_intercept_")
    if not is_classifier and (kernel == "linear" or not len(vectors)):
        return _build_regressor(model, _build_affine(coefficients @ vectors, intercepts))
    if is_classifier and model.get("break_ties") and len(model["classes_"]) > 2:
        raise ModelError(
            f"an {model.class_name} with break_ties=True is not supported; "
            "break_ties=False is, but it changes the label where the votes are tied"
        )
    calibration = np.array([model.get_float64("_probA"), model.get_float64("_probB")])
    machine = SupportVectors(
        vectors,
        coefficients,
        intercepts,
        kernel,
        float(model["_gamma"]),
        float(model["coef0"]),
        int(model["degree"]),
        model.get_floats("_n_support").astype(np.int64) if is_classifier else None,
        calibration if is_classifier and calibration.size else None,
    )
    if not is_classifier:
        return _build_regressor(model, machine)
    if kernel == "linear":
        machine = _rebase_on_unit_vectors(machine)
    return _build_classifier(model, machine, "identity" if calibration.size else None)


def _rebase_on_unit_vectors(machine: SupportVectors) -> SupportVectors:
    """Return the same linear classifier, without large dual coefficients that cancel in float32."""
    assert machine.counts is not None
    width = machine.vectors.shape[1]
    n_classes, offsets = machine.compute_output_width(width), np.cumsum(machine.counts)[:-1]
    blocks = zip(
        np.hsplit(machine.coefficients, offsets), np.split(machine.vectors, offsets), strict=True
    )
    # libsvm stores the two halves of the pair (i, j) in row j - 1 of class i and row i of class j.
    weights = np.stack([coefficients @ vectors for coefficients, vectors in blocks], axis=1)
    i, j = np.triu_indices(n_classes, 1)
    weights[j - 1, i] += weights[i, j]
    weights[i, j] = 0
    return replace(
        machine,
        vectors=np.tile(np.eye(width), (n_classes, 1)),
        coefficients=weights.reshape(n_classes - 1, -1),
        counts=np.full(n_classes, width),
    )


def _read_k_neighbors(model: ObjectStub) -> Predictor:
    points, targets = _read_matrix(model, "_fit_X"), model.get_float64("_y")
    metric, metric_params = model["effective_metric_"], model["effective_metric_params_"]
    order = model["p"] if metric == "minkowski" else _MINKOWSKI_ORDERS.get(metric)
    if order is None or metric_params.get("w") is not None:
        raise ModelError(
            f"a {model.class_name} requires the metric euclidean, manhattan, chebyshev or "
            f"minkowski, without w; got metric={format_value(metric)}. Fit it again"
        )
    order = resolve_value(metric_params.get("p", order))
    *_, search = read_search(model)

    def build_vote(values: Floats) -> NeighborVote:
        k, is_weighted = int(model["n_neighbors"]), model["weights"] == "distance"
        return NeighborVote(points, values, k, float(order), is_weighted, search)

    if model.class_name.endswith("Regressor"):
        n_targets = targets.shape[1] if targets.ndim == 2 else None
        return _build_regressor(model, build_vote(targets.reshape(len(targets), -1)), n_targets)
    n_classes = len(_read_classes(model))
    require_indices("the predictor's labels", targets.astype(np.int64), n_classes)
    one_hot = to_dense(targets[:, None] == np.arange(n_classes))
    return _build_classifier(model, build_vote(one_hot), "identity")


def _read_forest(model: ObjectStub) -> Predictor:
    if model.class_name.endswith("Classifier"):
        return _build_classifier(model, trees.read_forest(model), "identity")
    return _build_regressor(model, trees.read_forest(model), _count_targets(model))


def _build_booster(model: ObjectStub, function: DecisionFunction) -> Predictor:
    if model.class_name.endswith("Classifier"):
        return _build_classifier(model, function, "softmax")
    link: Link = "exp" if model["loss"] in ("poisson", "gamma") else "identity"
    return _build_regressor(model, function, link=link)


def _build_diagonals(scales: Floats) -> Floats:
    """Expand (K, C) to K diagonal matrices."""
    return scales[:, :, None] * np.eye(scales.shape[1])


def _read_gaussian_nb(model: ObjectStub) -> Predictor:
    variances = model.get_float64("sigma_" if "sigma_" in model else "var_")
    mixture = Gaussians(
        model.get_float64("class_prior_"),
        model.get_float64("theta_"),
        _build_diagonals(variances**-0.5),
    )
    return _build_classifier(model, mixture, "identity")


def _read_quadratic_discriminant(model: ObjectStub) -> Predictor:
    """Each class's score is its log prior and log density: a sum of squared whitened offsets."""
    rotations, scalings = (
        [to_dense(to_floats(array)) for array in resolve_items(model[name])]
        for name in ("rotations_", "scalings_")
    )
    whitenings = [axes * scale**-0.5 for axes, scale in zip(rotations, scalings, strict=True)]
    offsets = [-mean @ w for mean, w in zip(model.get_float64("means_"), whitenings, strict=True)]
    weights = np.repeat(np.eye(len(scalings)) / -2, list(map(len, scalings)), axis=0)
    bias = np.log(model.get_float64("priors_")) - [np.log(scale).sum() / 2 for scale in scalings]
    if len(bias) == 2:
        weights, bias = np.diff(weights), np.diff(bias)
    function = chain_functions(
        build_affine(np.hstack(whitenings), np.concatenate(offsets)),
        Function("square"),
        build_affine(weights, bias),
    )
    return _build_classifier(model, function, "softmax")


def _read_isolation_forest(model: ObjectStub) -> Predictor:
    description = Prediction(task="classification", estimator=model.class_name, classes=(-1, 1))
    return Predictor(description, trees.read_isolation_forest(model))


def _read_gaussian_mixture(model: ObjectStub) -> Predictor:
    means = model.get_float64("means_")
    whitening: Floats = model.get_float64("precisions_cholesky_")
    match model["covariance_type"]:
        case "tied":
            whitening = np.repeat(whitening[None], len(means), axis=0)
        case "diag" | "spherical":
            whitening = _build_diagonals(whitening.reshape(len(means), -1) * np.ones_like(means))
    mixture = Gaussians(model.get_float64("weights_"), means, whitening)
    return _build_clusterer(model, mixture, len(means))


# Parameters that only affect `fit`, in several entries.
_SOLVER_PARAMETERS = "max_iter n_jobs random_state tol verbose warm_start"
_LINEAR_PARAMETERS = f"alpha class_weight fit_intercept l1_ratio {_SOLVER_PARAMETERS}"
_SGD_PARAMETERS = f"""{_LINEAR_PARAMETERS} C average early_stopping epsilon eta0 learning_rate
    n_iter_no_change penalty power_t shuffle validation_fraction"""
_RIDGE_PARAMETERS = f"""{_LINEAR_PARAMETERS} alpha_per_target alphas copy_X cv gcv_mode normalize
    positive scoring solver store_cv_results store_cv_values"""
_LIBLINEAR_PARAMETERS = f"{_LINEAR_PARAMETERS} C dual intercept_scaling penalty"
_TREE_PARAMETERS = f"""{_SOLVER_PARAMETERS} base_estimator ccp_alpha class_weight criterion
    estimator estimator_params max_depth max_features max_leaf_nodes min_impurity_decrease
    min_impurity_split min_samples_leaf min_samples_split min_weight_fraction_leaf monotonic_cst
    n_estimators"""

PREDICTORS = ReaderTable[Predictor](
    EstimatorReader(
        "LinearRegression Ridge RidgeCV", _read_linear_regressor, ignored=_RIDGE_PARAMETERS
    ),
    EstimatorReader(
        "ElasticNet ElasticNetCV Lars LarsCV Lasso LassoCV LassoLars LassoLarsCV",
        _read_linear_regressor,
        ignored=f"""{_LINEAR_PARAMETERS} alphas copy_X cv eps fit_path jitter max_n_alphas n_alphas
            n_nonzero_coefs normalize positive precompute selection""",
    ),
    EstimatorReader(
        "ARDRegression BayesianRidge",
        _read_linear_regressor,
        ignored=f"""{_LINEAR_PARAMETERS} alpha_1 alpha_2 alpha_init compute_score copy_X lambda_1
            lambda_2 lambda_init n_iter normalize threshold_lambda""",
    ),
    EstimatorReader(
        "HuberRegressor QuantileRegressor TheilSenRegressor",
        _read_linear_regressor,
        ignored=f"""{_LINEAR_PARAMETERS} copy_X epsilon max_subpopulation n_subsamples quantile
            solver solver_options""",
    ),
    EstimatorReader(
        "GammaRegressor PoissonRegressor",
        lambda model: _read_linear_regressor(model, "exp"),
        ignored=f"{_LINEAR_PARAMETERS} family solver",
        choices={"link": ("log",)},  # saved before 1.1
    ),
    EstimatorReader(
        "LinearSVR", _read_linear_regressor, ignored=f"{_LIBLINEAR_PARAMETERS} epsilon loss"
    ),
    EstimatorReader("SGDRegressor", _read_linear_regressor, ignored=f"{_SGD_PARAMETERS} loss"),
    EstimatorReader(
        "LinearSVC", _read_linear_classifier, ignored=f"{_LIBLINEAR_PARAMETERS} loss multi_class"
    ),
    EstimatorReader(
        "RidgeClassifier RidgeClassifierCV", _read_linear_classifier, ignored=_RIDGE_PARAMETERS
    ),
    EstimatorReader(
        "Perceptron SGDClassifier", _read_sgd_classifier, handled="loss", ignored=_SGD_PARAMETERS
    ),
    EstimatorReader(
        "LogisticRegression LogisticRegressionCV",
        _read_logistic_regression,
        handled="multi_class solver",
        ignored=f"""{_LIBLINEAR_PARAMETERS} Cs alphas cv l1_ratios refit scoring
            use_legacy_attributes""",
    ),
    EstimatorReader(
        "LinearDiscriminantAnalysis",
        lambda model: _read_linear_classifier(model, "softmax"),
        ignored="covariance_estimator n_components priors shrinkage solver store_covariance tol",
    ),
    EstimatorReader(
        "QuadraticDiscriminantAnalysis",
        _read_quadratic_discriminant,
        ignored="covariance_estimator priors reg_param shrinkage solver store_covariance tol",
    ),
    EstimatorReader(
        "NuSVC NuSVR SVC SVR",
        _read_svm,
        handled="break_ties coef0 decision_function_shape degree gamma probability",
        ignored=f"{_SOLVER_PARAMETERS} C cache_size class_weight epsilon nu shrinking",
        choices={"kernel": ("linear", "poly", "rbf", "sigmoid")},
    ),
    EstimatorReader(
        "KNeighborsClassifier KNeighborsRegressor",
        _read_k_neighbors,
        handled=SEARCH_PARAMETERS,
        ignored="n_jobs",
        choices={"weights": ("uniform", "distance", None)},
    ),
    EstimatorReader(
        """DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor
        ExtraTreesClassifier ExtraTreesRegressor RandomForestClassifier RandomForestRegressor""",
        _read_forest,
        handled="categorical_features",
        ignored=f"{_TREE_PARAMETERS} bootstrap max_samples oob_score splitter",
    ),
    EstimatorReader(
        "IsolationForest",
        _read_isolation_forest,
        ignored=f"""{_TREE_PARAMETERS} bootstrap bootstrap_features contamination max_samples
            oob_score""",
    ),
    EstimatorReader(
        "GradientBoostingClassifier GradientBoostingRegressor",
        lambda model: _build_booster(model, trees.read_gradient_boosting(model)),
        handled="learning_rate",
        ignored=f"{_TREE_PARAMETERS} alpha n_iter_no_change subsample validation_fraction",
        choices={
            "init": (None, "zero"),
            "loss": (
                *("log_loss", "exponential", "squared_error", "absolute_error", "huber"),
                *("quantile", "deviance", "ls", "lad"),
            ),
        },
    ),
    EstimatorReader(
        "HistGradientBoostingClassifier HistGradientBoostingRegressor",
        lambda model: _build_booster(model, trees.read_histogram_boosting(model)),
        handled="categorical_features",
        ignored=f"""{_TREE_PARAMETERS} early_stopping interaction_cst l2_regularization
            learning_rate max_bins n_iter_no_change quantile scoring validation_fraction""",
        choices={
            "loss": (
                *("log_loss", "squared_error", "absolute_error", "gamma", "poisson", "quantile"),
                *("auto", "binary_crossentropy", "categorical_crossentropy", "least_squares"),
                "least_absolute_deviation",
            )
        },
    ),
    EstimatorReader(
        "MLPClassifier MLPRegressor",
        _read_mlp,
        handled="activation",
        ignored=f"""{_SOLVER_PARAMETERS} alpha batch_size beta_1 beta_2 early_stopping epsilon
            hidden_layer_sizes learning_rate learning_rate_init max_fun momentum n_iter_no_change
            nesterovs_momentum power_t shuffle solver validation_fraction""",
        choices={"loss": ("log_loss", "squared_error", "poisson", "squared_loss")},
    ),
    EstimatorReader(
        "KMeans MiniBatchKMeans",
        _read_k_means,
        ignored=f"""{_SOLVER_PARAMETERS} algorithm batch_size compute_labels copy_x init init_size
            max_no_improvement n_clusters n_init precompute_distances reassignment_ratio""",
    ),
    EstimatorReader(
        "GaussianMixture",
        _read_gaussian_mixture,
        ignored=f"""{_SOLVER_PARAMETERS} init_params means_init n_components n_init precisions_init
            reg_covar verbose_interval weights_init""",
        choices={"covariance_type": ("full", "tied", "diag", "spherical")},
    ),
    EstimatorReader("GaussianNB", _read_gaussian_nb, ignored="priors var_smoothing"),
)
