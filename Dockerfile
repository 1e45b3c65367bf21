# Classic syntax only: the docker SDK has no BuildKit. One stage, since the classic builder builds every stage that
# comes before its target. Build with `nox -s image`, which sets the arguments as repro/image.py gives them.
ARG BASE=docker.io/library/python:3.14-slim-trixie
FROM ${BASE}
ARG TARGET=cpu
COPY .python-version containers/install.sh containers/${TARGET}.txt /opt/containers/
ARG SYSTEM_PACKAGES
ARG HOST_PIP
RUN sh /opt/containers/install.sh /opt/containers/${TARGET}.txt ${SYSTEM_PACKAGES}
COPY . /opt/turnahead
RUN /opt/venv/bin/pip install --quiet --no-cache-dir --no-index --no-deps --no-build-isolation /opt/turnahead
ENV PATH=/opt/venv/bin:$PATH PYTHONNOUSERSITE=1 PYTHONUNBUFFERED=1
ENTRYPOINT ["turnahead"]
