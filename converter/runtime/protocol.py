"""The private inputs, output and metadata of a converted graph.

A file declares only `points` and its documented outputs, because onnxruntime warns of every input
that has a default. The inputs below are initializers in the file, and our sessions declare them.
Stored files contain these strings, so they never change.
"""

import numpy as np

# A file's `model_version` is 0 if its graph has none of the inputs below. From this version on it
# has `INPUT_DEFAULTS`, and the entry of `OPTIONAL_INPUTS` at the version minus this.
BASE_VERSION = 1

KERNELS_KEY = "isomap.kernels"  # Present if the graph calls the functions that have kernels.
SPARSE_KEY = "isomap.sparse"  # Present if sparse rows are searched without being made dense.
ALWAYS_SEARCH_KEY = "isomap.always_search"  # Present if every row needs scikit-learn's search.
IDS_KEY, LABELS_KEY = "isomap.ids", "isomap.labels"  # Attachments: JSON lists, as UTF-8 bytes.

# If false, a row that needs an unusually long search may be left unsettled.
ALLOWS_SLOW_SEARCH = "retry"
# If `points` has no rows, the graph embeds the rows that have these neighbors.
GIVEN_NEIGHBORS = "neighbour_index", "neighbour_distance", "neighbour_count"
INPUT_DEFAULTS = {
    ALLOWS_SLOW_SEARCH: np.array(True),
    GIVEN_NEIGHBORS[0]: np.zeros((0, 1), np.int64),
    GIVEN_NEIGHBORS[1]: np.zeros((0, 1)),
    GIVEN_NEIGHBORS[2]: np.zeros((0, 1), np.int64),
}
# The predictor runs if the embedding has fewer values than this. A flag would be simpler, but
# onnxruntime can crash while it folds an If on a constant.
PREDICT_BELOW = "predict_below"
# The training points (N, k) that vote in a k-nearest neighbors predictor, if they are given. It is
# also the key of the attached search that finds them.
VOTERS = "isomap.voters"
# The rows (N, F) whose neighbors are given, for a predictor that also reads their features.
GIVEN_POINTS = "isomap.given_points"
OPTIONAL_INPUT_TYPES = {PREDICT_BELOW: np.int64, VOTERS: np.int64, GIVEN_POINTS: np.float64}
OPTIONAL_INPUTS = (), (PREDICT_BELOW,), (PREDICT_BELOW, VOTERS), (PREDICT_BELOW, GIVEN_POINTS)

# Added to the version if the graph can rank the training points by geodesic distance. The input is
# one row (1, 2m) of `UNREACHABLE`. The output (N, 2m) holds m distances, and then m indices.
RANKING_VERSION = 8
INITIAL_RANKING, RANKING = "initial_ranking", "geodesic_ranking"

SETTLED = "settled"  # (N, 1): false if a row needs scikit-learn's search.

# The size of the intermediate tensors. A session on CUDA replaces this initializer.
TILE_BYTES, DEFAULT_TILE_BYTES = "tile_bytes", 2**21
