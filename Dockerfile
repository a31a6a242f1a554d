FROM python:3.13-slim AS build

WORKDIR /source
COPY . .
RUN python -m venv --without-pip /opt/servedby \
    && python -m pip --python /opt/servedby/bin/python install --no-cache-dir '.[postgres]'


FROM python:3.13-slim

RUN useradd --uid 10001 --user-group --home-dir /var/lib/servedby --shell /usr/sbin/nologin servedby \
    && install --directory --owner servedby --group servedby /var/lib/servedby
COPY --from=build /opt/servedby /opt/servedby

# The data folder defaults to $XDG_DATA_HOME/servedby. numpy would start a thread for each of the host's
# cores, whatever the container may use.
ENV PATH=/opt/servedby/bin:$PATH XDG_DATA_HOME=/var/lib OPENBLAS_NUM_THREADS=1

# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
VOLUME /var/lib/servedby
EXPOSE 8080 9780

# Not urllib, which would send this through an HTTP_PROXY that is meant for upstreams.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1:9780'); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]

ENTRYPOINT ["servedby"]
CMD ["serve", "--config", "/etc/servedby/servedby.yaml", "--listen", "0.0.0.0:8080", "--admin-listen", "0.0.0.0:9780"]
