# From the root of a clone:  docker build -f deploy/Dockerfile --target site -t dpvger-site .
# The targets are site, server and demo. For a GPU, set TORCH_INDEX to one of PyTorch's CUDA indexes.
FROM python:3.11-slim AS source
WORKDIR /src
COPY LICENSE README.md pyproject.toml ./
COPY deploy/demo.py deploy/
COPY scenarios/*.yaml scenarios/
COPY dpvger dpvger
COPY server server
COPY sites sites
# .dockerignore cannot tell a folder from a file that has no suffix, such as a DICOM file.
RUN find dpvger server sites -depth \( -type d -empty -o ! -type d ! -name '*.*' \) -delete

FROM python:3.11-slim AS base
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/src/constraints.txt XDG_CACHE_HOME=/cache
RUN useradd --uid 10001 --create-home dpvger && install -d -o dpvger -g dpvger -m 700 /data /cache
COPY constraints.txt requirements-site.txt /src/
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch && pip install -r /src/requirements-site.txt
COPY --from=source /src /src
WORKDIR /data
ENTRYPOINT ["dpvger"]

FROM base AS site
RUN pip install --no-deps /src
USER 10001
CMD ["site", "run", "/data"]

FROM base AS server
RUN pip install /src
USER 10001
ENV MPLCONFIGDIR=/cache
EXPOSE 9092
CMD ["server", "run", "/data"]

# Sets up and feeds the parties of compose.yaml. A new volume takes its owner from the folder that it covers.
FROM server AS demo
RUN mkdir /data/hub /data/north /data/harbour /data/valley
ENTRYPOINT ["python", "/src/deploy/demo.py"]
