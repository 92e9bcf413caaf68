FROM python:3.14-slim AS build
COPY . /source
RUN python -m venv /opt/spann && /opt/spann/bin/pip install --no-cache-dir '/source[server,text]'

FROM python:3.14-slim
COPY --from=build /opt/spann /opt/spann
ENV PATH=/opt/spann/bin:$PATH NUMBA_CACHE_DIR=/var/cache/spann HF_HOME=/data/.models SPANN_HOST=0.0.0.0
# Any user may write to /data and read the kernel cache, so the image runs under any --user.
RUN useradd --uid 10001 spann && install -d -o spann /var/cache/spann && install -d -m 1777 /data
USER 10001
# Kernels are compiled for one CPU model. On another, the server compiles again before it is ready.
RUN python -c "from spann.warmup import warm_kernels; warm_kernels()"
VOLUME /data
EXPOSE 6333
HEALTHCHECK --start-period=120s CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:6333/readyz')"]
ENTRYPOINT ["spann"]
CMD ["serve", "/data"]
