# Any Debian or Ubuntu image with Python 3.11 or later and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS dependencies
# A build of PyTorch: cpu, or a CUDA one such as cu130.
ARG TORCH=cpu
# Comma-separated extras of pyproject.toml, as in export,optuna.
ARG EXTRAS=
# For mirrors. These reach only the build stages, not the image.
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /build
RUN python3 -m venv /opt/venv
COPY constraints.txt ./
# pip's plain torch is a CUDA build of several GB. If no mirror has the chosen build, uv knows where it is published.
RUN torch="$(grep '^torch==' constraints.txt)" \
    && if ! pip install --no-deps "${torch}+${TORCH}"; then \
        echo "Fetching ${torch}+${TORCH} with uv instead." \
        && pip install --target /build/uv 'uv>=0.8' \
        && /build/uv/bin/uv pip install --python /opt/venv/bin/python --no-cache --no-deps --compile-bytecode \
            --torch-backend "${TORCH}" "${torch}"; \
    fi
# The dependencies are installed for an empty stand-in of the package, so that a change of the source keeps this layer.
COPY pyproject.toml LICENSE ./
RUN python -c "import pathlib, tomllib; \
[pathlib.Path('src', *name.split('.')).mkdir(parents=True, exist_ok=True) \
for name in tomllib.load(open('pyproject.toml', 'rb'))['tool']['setuptools']['packages']]" \
    && mkdir conf && touch README.md \
    && pip install --prefer-binary --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && pip uninstall --yes graphher

FROM ${BASE_IMAGE} AS wheel
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
WORKDIR /build
RUN python3 -m venv /opt/venv
COPY pyproject.toml README.md LICENSE ./
COPY conf conf
COPY src src
RUN /opt/venv/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM ${BASE_IMAGE}
# EGL with Mesa's software renderer draws videos without a display or a GPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libegl1 libgl1-mesa-dri libopengl0 \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode 1777 /runs
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=wheel /wheel /opt/wheel
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps --no-index /opt/wheel/*.whl
# /dev/shm stays writable under a read-only root. USER answers for a uid that /etc/passwd does not list.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/dev/shm \
    TMPDIR=/dev/shm \
    USER=graphher \
    MUJOCO_GL=egl \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics \
    PYTHONUNBUFFERED=1
# From here, the default runs/ is the mounted folder.
WORKDIR /
USER 10001:10001
ENTRYPOINT ["graphher"]
CMD ["--help"]
