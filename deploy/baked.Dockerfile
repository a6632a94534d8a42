# An image that holds the models of a directory, already converted:
#   docker build -t my-models -f deploy/baked.Dockerfile models
ARG BASE=isomap-service

FROM ${BASE} AS convert
COPY --chown=10001:10001 . /tmp/files
RUN isomap serve --import-only --models /tmp/files --store /tmp/store

FROM ${BASE}
# Outside /models, where a mounted volume would hide it.
COPY --from=convert --chown=10001:10001 /tmp/store /store
ENV ISOMAP_STORE=/store
