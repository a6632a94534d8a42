import pandas as pd
import pytest
from sklearn.datasets import make_swiss_roll
from sklearn.manifold import Isomap


@pytest.fixture(scope="session")
def radius_model(server):
    """A model with feature names and a radius, which is served as "radius"."""
    frame = pd.DataFrame(make_swiss_roll(300, random_state=0)[0], columns=["x", "y", "z"])
    model = Isomap(n_neighbors=None, radius=7.0).fit(frame)
    server.upload_model(model, "radius").raise_for_status()
    return model
