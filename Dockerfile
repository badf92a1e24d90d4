# Two images. `frontend` serves, and tunes on the CPU. `gpu`, the default, adds CUDA from wheels.
# BASE is any Debian-like image with Python 3.14 and its venv module.
ARG BASE=python:3.14-slim

# The libraries depend on pyproject.toml alone, so a change to the sources leaves them cached.
FROM ${BASE} AS libraries
ENV PATH=/opt/convtune/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY pyproject.toml .
RUN python3 -m venv /opt/convtune \
    && python3 -c 'import pathlib, tomllib; \
project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
lists = {"core": project["dependencies"], **project["optional-dependencies"]}; \
[pathlib.Path(name + ".txt").write_text("\n".join(lists[name])) for name in lists]' \
    && pip install -r core.txt -r onnx.txt

FROM libraries AS gpu-libraries
# cuda12 for a driver older than 580.
ARG CUDA=cuda13
RUN pip install -r core.txt -r "${CUDA}.txt"

FROM libraries AS package
COPY . .
RUN pip install --no-deps --no-warn-script-location --prefix /package .

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home convtune \
    && install --directory --owner convtune --group convtune /data /cache
ENV PATH=/opt/convtune/bin:$PATH \
    CONVTUNE_HOST=0.0.0.0 \
    CONVTUNE_PORT=8000 \
    CONVTUNE_DATABASE=/data/convtune.db \
    CONVTUNE_CACHE_DIR=/cache
USER 10001
WORKDIR /data
VOLUME /data /cache
EXPOSE 8000
# A worker's private endpoint, which is alive if it answers 401, may stand on the same port.
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s \
    CMD ["python3", "-c", "import http.client, os; link = http.client.HTTPConnection('127.0.0.1', os.environ['CONVTUNE_PORT']); link.request('GET', '/healthz'); assert link.getresponse().status in (200, 401)"]
ENTRYPOINT ["convtune"]
CMD ["serve"]

FROM runtime AS frontend
COPY --from=libraries /opt/convtune /opt/convtune
COPY --from=package /package /opt/convtune

FROM runtime AS gpu
# Without a GPU this image stops with a message, and does not fall back to the CPU.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CONVTUNE_WORKER_DEVICE=cuda
COPY --from=gpu-libraries /opt/convtune /opt/convtune
COPY --from=package /package /opt/convtune
