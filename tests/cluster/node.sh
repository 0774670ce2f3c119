#!/usr/bin/env bash
# One Kubernetes node, as PID 1 of its own user, mount, network and PID namespaces. The kubelet
# rewrites kernel settings, so this must never be the machine's root. It ends with its input.
set -euo pipefail
read -r _ outside _ </proc/self/uid_map
((outside > 0 && $$ == 1)) || { echo "run this through tests/cluster/node.py" >&2; exit 1; }

cd "$1"
home=$PWD address=10.200.0.1
export HOME=$home KUBECONFIG=$home/kubeconfig AWS_EC2_METADATA_DISABLED=true
export PATH=$home/tools/containerd/usr/sbin:$home/tools/containerd/usr/bin:$home/tools/conda/bin:/usr/sbin:/usr/bin:/sbin:/bin
for folder in /run /var/lib /var/log /opt; do mount -t tmpfs tmpfs $folder; done
mount --make-rshared /
hostname node
ip link set lo up
ip link add node0 type bridge
ip address add $address/24 dev node0
ip link set node0 up
ip route add 10.96.0.0/24 dev node0
echo 1 >/proc/sys/net/ipv4/ip_forward # of this namespace alone

start() { "$@" >"$1.log" 2>&1 & }
await() {
    for _ in {1..600}; do "$@" &>/dev/null && return; sleep 0.2; done
    echo "timed out: $*" >&2
    exit 1
}

openssl genrsa -out accounts.key 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
cat >kubeconfig <<EOF
apiVersion: v1
kind: Config
current-context: node
contexts: [{name: node, context: {cluster: node, user: admin}}]
clusters: [{name: node, cluster: {server: "https://$address:6443", certificate-authority: $home/certs/apiserver.crt}}]
users: [{name: admin, user: {token: "$token"}}]
EOF
chmod 600 kubeconfig

mkdir cni
cat >cni/pods.conflist <<EOF
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam":
 {"type": "host-local", "subnet": "10.244.0.0/22", "routes": [{"dst": "0.0.0.0/0"}]}}]}
EOF
cat >containerd.toml <<EOF
version = 2
root = "$home/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:latest"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {bin_dir = "$home/tools/conda/lib/cni", conf_dir = "$home/cni"}
EOF
cat >kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
clusterDNS: [$address]
clusterDomain: cluster.local
volumePluginDir: $home/flex
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
EOF

start etcd --data-dir=etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --allow-privileged \
    --advertise-address=$address --bind-address=$address --service-cluster-ip-range=10.96.0.0/24 \
    --token-auth-file=tokens.csv --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --service-account-issuer=https://kubernetes.default.svc
start containerd --config=containerd.toml
await ctr version
for image in images/*.tar; do ctr --namespace=k8s.io images import "$image" >/dev/null; done
await kubectl get --raw /readyz

control=(--kubeconfig=kubeconfig --leader-elect=false --secure-port=0)
start kube-controller-manager "${control[@]}" --service-account-private-key-file=accounts.key \
    --root-ca-file=certs/apiserver.crt --flex-volume-plugin-dir=flex \
    --use-service-account-credentials --horizontal-pod-autoscaler-sync-period=2s
start kube-scheduler "${control[@]}"
start kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --node-ip=$address
start kube-proxy --kubeconfig=kubeconfig --proxy-mode=nftables --cluster-cidr=10.244.0.0/22 \
    --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
    --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0
await kubectl wait node/node --for=condition=Ready
await kubectl get serviceaccount/default configmap/kube-root-ca.crt
echo ready
cat >/dev/null
