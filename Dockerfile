# Guild with three of its extras, and no agents and no Redis. docs/deploying.md shows how to add yours.

FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY guild guild
RUN python -m venv /opt/guild \
    && /opt/guild/bin/pip install --no-cache-dir -c constraints.txt ".[gateway,llm,otel]"

FROM python:3.13-slim
RUN useradd --uid 10001 --no-create-home guild
COPY --from=build /opt/guild /opt/guild
ENV PATH=/opt/guild/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    GUILD_PROBE_HOST=0.0.0.0 \
    GUILD_PROBE_PORT=9464
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /app
EXPOSE 9464
ENTRYPOINT ["guild"]
CMD ["--help"]
