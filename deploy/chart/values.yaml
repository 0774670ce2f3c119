# None of this is trusted: owners and clients check the enclaves. docs/kubernetes.md is the guide.

# sgx, tdx or snp. `simulated` protects nothing.
platform: ""

images:
  # The `cloister` command, from `make image`. On the simulated platform it plays every role.
  tools: ""
  # From `deploy/container.py build`, one for each role that you use. Name them by digest.
  keys: ""
  serve: ""
  train: ""
  job: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

s3:
  # A Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and AWS_REGION or AWS_ENDPOINT_URL.
  secret: ""

keys:
  # Another release's key service, as https://host:port. This one then starts none.
  url: ""
  replicas: 3
  # s3://BUCKET/PREFIX; or else `volume`, a volume source that all replicas can write. Not on sgx.
  store: ""
  volume: {}
  # Which replicas may join, as [policy] in the settings, in TOML [default: this very code].
  policy: ""
  serviceType: ClusterIP
  epc: 256Mi
  resources: {requests: {cpu: 50m, memory: 32Mi}}
  nodeSelector: {}
  tolerations: []

servers:
  # The ID that `cloister deploy` prints. Without it, no server is started.
  service: ""
  replicas: 3
  # s3://BUCKET/PREFIX, which is read again every `sync`; or else `volume`, a volume source.
  models: ""
  sync: 5s
  volume: {}
  memory: 32MiB
  threads: 1
  queue: 128
  serviceType: ClusterIP
  # The enclave's size, as `sgx.py build --size` had it.
  epc: 128Mi
  resources: {requests: {cpu: 500m, memory: 64Mi}}
  nodeSelector: {}
  tolerations: []

monitor:
  # With Linux's own SGX driver: the processes whose page faults stand in for paging.
  faultsOf: [loader]

controller:
  # From `cloister fleet profile`, in pages a second. Without it, nothing is drained.
  breaksAt: null
  share: 0.7
  minimum: 1
  # Processes whose enclaves are not foreign, besides this release's servers and key service.
  own: [aesm_service]

autoscaling:
  # `api`: an HPA on the controller's own APIService, of which a cluster can have one.
  # `keda`: a ScaledObject on `prometheus`. `adapter`: an HPA on your Prometheus adapter.
  through: none
  prometheus: ""
  minReplicas: 2
  maxReplicas: 10
  # The requests that one server should hold on average, waiting or running.
  targetLoad: 1
  scaleDownSeconds: 300

functions:
  # The keys of those who may register functions, and of those who may start them.
  publishers: []
  users: []
  # Of the `job` image.
  measurements: []
  # Further lines for the policies' [enclave], such as a minimum TCB, in TOML.
  policy: ""
  # A volume source for the registry.
  volume: {}
  memory: 2GiB
  # Each running instance takes one port of the Service, from 9500 on.
  instances: 20
  serviceType: ClusterIP
  epc: 512Mi
  resources: {}
  nodeSelector: {}
  tolerations: []

training:
  # Each becomes a Job. Its volume has the files of `cloister runs deploy` in files/, and gets state/.
  #   fashion: {service: fashion@6d78…, volume: {persistentVolumeClaim: {claimName: fashion}}, memory: 93MiB, threads: 2}
  runs: {}
  epc: 256Mi
  resources: {requests: {cpu: 500m, memory: 128Mi}}
  nodeSelector: {}
  tolerations: []

collateral:
  # One that runs elsewhere. Otherwise this release starts its own, with `flags`.
  url: ""
  flags: []

# For Intel's device plugin.
sgx:
  nodeSelector: {intel.feature.node.kubernetes.io/sgx: "true"}
  # The node's groups that own /dev/sgx_enclave and the socket in `aesmd`.
  groups: []
  aesmd: /var/run/aesmd

# For tdx and snp, with Confidential Containers.
confidentialVm:
  # [default: kata-qemu-tdx or kata-qemu-snp]
  runtimeClass: ""
  # From `deploy/coco.py`, by role: keys, serve, train and job.
  initData: {}

simulated:
  # The code to pretend to be, by role, for trying an upgrade.
  measurements: {}
  # An emulated EPC of this size for the servers, in a folder of each node that user 65532 can write.
  epc: ""
  folder: /var/lib/cloister
