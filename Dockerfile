# docker build -t isomap-service .                       for the CPU
# docker build -t isomap-service:cuda --target cuda .    for an NVIDIA GPU
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends binutils
RUN python -m venv --without-pip /opt/isomap
ENV PIP_PYTHON=/opt/isomap/bin/python PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY requirements.lock .
# The libraries' test suites and debugging symbols are a good part of their size.
RUN python -m pip install --only-binary :all: -r requirements.lock \
    && find /opt/isomap -type d -name tests -prune -exec rm -r {} + \
    && find /opt/isomap -type f -name '*.so*' ! -path '*.libs/*' -exec strip --strip-unneeded {} +
COPY . .
RUN python -m pip install --no-deps .


# The two onnxruntime packages own the same files. The extras bring CUDA and cuDNN as wheels.
FROM build AS build-cuda
RUN version=$(python -m pip freeze | sed -n 's/^onnxruntime==//p') \
    && python -m pip uninstall -y onnxruntime \
    && python -m pip install "onnxruntime-gpu[cuda,cudnn]==$version"


FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home isomap \
    && install -d -o isomap -g isomap /models
ENV PATH=/opt/isomap/bin:$PATH HOME=/tmp ISOMAP_HOST=0.0.0.0 ISOMAP_PORT=8000 ISOMAP_MODELS=/models
USER 10001:10001
WORKDIR /models
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-I", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['ISOMAP_PORT'])); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["isomap"]
CMD ["serve"]


FROM runtime AS cuda
COPY --from=build-cuda /opt/isomap /opt/isomap
ENV ISOMAP_DEVICE=cuda NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM runtime AS cpu
COPY --from=build /opt/isomap /opt/isomap
