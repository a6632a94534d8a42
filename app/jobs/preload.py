"""The modules that the fork server imports once, so that child processes start quickly."""

import gc

import app.jobs.cache
import app.tasks.conversion  # noqa: F401
import converter.comparison.changes
import converter.export.conversion
import converter.reading  # noqa: F401

# Otherwise a child's first garbage collection writes to, and so copies, every page of these.
gc.freeze()
