"""The scikit-learn estimators of XGBoost and LightGBM, read without those libraries.

Each keeps its trees in the library's own serialization, which a module here parses as data.
"""

from converter.model.predictors import Predictor
from converter.reading.boosters import lightgbm, xgboost
from converter.reading.registry import EstimatorReader, ReaderTable

BOOSTERS = ReaderTable[Predictor](
    EstimatorReader(
        "XGBClassifier XGBRegressor XGBRFClassifier XGBRFRegressor",
        xgboost.read_estimator,
        handled="best_iteration missing num_parallel_tree",
        # The serialized model records the effect of these.
        ignored="""base_score best_ntree_limit best_score booster callbacks colsample_bylevel
            colsample_bynode colsample_bytree device early_stopping_rounds enable_categorical
            eval_metric feature_types feature_weights gamma gpu_id grow_policy importance_type
            interaction_constraints kwargs learning_rate max_bin max_cat_threshold max_cat_to_onehot
            max_delta_step max_depth max_leaves min_child_weight monotone_constraints multi_strategy
            n_estimators n_jobs objective predictor random_state reg_alpha reg_lambda
            sampling_method scale_pos_weight subsample tree_method use_label_encoder
            validate_parameters verbosity""",
        package="xgboost",
    ),
    EstimatorReader(
        "LGBMClassifier LGBMRegressor",
        lightgbm.read_estimator,
        ignored="""boosting_type class_weight colsample_bytree importance_type learning_rate
            max_depth min_child_samples min_child_weight min_split_gain n_estimators n_jobs
            num_leaves objective random_state reg_alpha reg_lambda silent subsample
            subsample_for_bin subsample_freq""",
        choices={"pred_early_stop": (False,)},
        keywords="_other_params",
        package="lightgbm",
    ),
)
