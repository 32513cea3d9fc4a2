# syntax=docker/dockerfile:1
# check=skip=all
ARG PYTHON=3.12

FROM --platform=$BUILDPLATFORM python:${PYTHON}-slim AS base
ARG UID=1000
WORKDIR /srv/app
ENV PATH="/srv/app/bin:$PATH" \
    # Shown on the front page.
    GREETING="hello there"

# The tools stay out of the last stage.
FROM base AS Builder
COPY --from=tools:1 /tool /bin/
RUN --mount=type=cache,target=/root/.cache \
    tool sync && \
    tool build

FROM node:22 AS test
COPY --from=base /srv /srv

FROM base
COPY --from=builder --chown=$UID:$UID --chmod=750 /srv/app/dist/ .
COPY <<EOF settings.ini
greeting = $GREETING
EOF
RUN <<EOF
set -e
serve --check
EOF
USER $UID
EXPOSE 8000
ENTRYPOINT ["serve", "--port", "8000"]
