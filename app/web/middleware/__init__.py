"""The layers that every request passes through: CORS, then `request`, then `dispatch`."""
