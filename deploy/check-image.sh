#!/usr/bin/env bash
# Builds the CPU image, starts it, uploads a model, and compares its embeddings with scikit-learn's.
# Then it does the same for an image with that model baked in.
# Needs curl, python3, and either a Docker engine or, as root, buildah, debootstrap and a
# standalone build of the Python that .python-version names.
set -euo pipefail
cd "$(dirname "$0")/.."

image=localhost/isomap-service:check
baked_image=localhost/isomap-service:check-baked
work_directory=$(mktemp -d)
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
ISOMAP_API_KEY=$(python3 -c 'import secrets; print(secrets.token_hex())')
export ISOMAP_API_KEY
container=

if docker info > /dev/null 2>&1; then
    build_image() { docker build "$@"; }
    build_service_image() { build_image -t $image .; }
    start_container() {
        container=$(docker run -d --read-only --tmpfs /tmp --cap-drop ALL -e ISOMAP_API_KEY \
            -p "127.0.0.1:$port:8000" "$1")
    }
    run_in_container() { docker exec -i "$container" "$@"; }
    get_image_config() { docker image inspect --format '{{json .Config}}' $image; }
    stop_container() { docker stop "$container" && docker logs "$container" && docker rm -v "$container"; }
else
    export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
    version=$(cat .python-version)
    base=localhost/isomap-base:$version
    # Substitutes for the official Python image, with the host's CA certificates.
    make_base() {
        debootstrap --variant=minbase --include=ca-certificates trixie "$work_directory/base"
        cp -a "$("python$version" -c 'import sys; print(sys.base_prefix)')/." "$work_directory/base/usr/local"
        cp /etc/ssl/certs/ca-certificates.crt "$work_directory/base/etc/ssl/certs"
        rm -rf "$work_directory"/base/{var/cache/apt/archives/*.deb,var/lib/apt/lists/*,usr/share/{doc,locale}/*}
        container=$(buildah from scratch)
        buildah add "$container" "$work_directory/base" /
        buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$container"
        buildah commit --rm "$container" $base
        container=
    }
    build_image() { buildah build --layers "$@"; }
    build_service_image() {
        buildah inspect --type image $base > /dev/null 2>&1 || make_base
        build_image --build-arg BASE=$base -t $image .
    }
    start_container() {
        container=$(buildah from --pull-never "$1")
        # With no network of its own, the container listens on the host.
        buildah config --env ISOMAP_HOST=127.0.0.1 --env ISOMAP_PORT="$port" \
            --env ISOMAP_API_KEY="$ISOMAP_API_KEY" "$container"
        buildah run "$container" -- sh -c 'echo $$ > /tmp/server.pid; exec isomap serve' \
            > "$work_directory/log" 2>&1 &
    }
    run_in_container() { buildah run "$container" -- "$@"; }
    get_image_config() { buildah inspect --type image $image | get_json_field '["Docker"]["config"]'; }
    stop_container() {
        run_in_container sh -c 'kill "$(cat /tmp/server.pid)"' || true
        wait
        cat "$work_directory/log"
        buildah rm "$container"
    }
fi
trap '[ -z "$container" ] || stop_container; rm -rf "$work_directory"' EXIT

get_json_field() { python3 -c "import json, sys; print(json.dumps(json.load(sys.stdin)$1))"; }
call_api() { curl -sS --fail-with-body -H "Authorization: Bearer $ISOMAP_API_KEY" "127.0.0.1:$port$1" "${@:2}"; }
run_python_in_container() {
    run_in_container python -c "
import json, pickle, sys
import numpy as np
from sklearn.datasets import make_swiss_roll
from sklearn.manifold import Isomap
training, points = np.split(make_swiss_roll(600, random_state=0)[0], [500])
isomap = Isomap(n_neighbors=10, eigen_solver='dense').fit(training)
$1"
}
wait_until_ready() {
    curl -s --fail --retry 60 --retry-delay 1 --retry-all-errors -o /dev/null "127.0.0.1:$port/readyz"
}
check_embeddings() {
    call_api '/embed?model=roll' -H 'Content-Type: text/csv' --data-binary "@$work_directory/points.csv" |
        run_python_in_container '
actual, reference = json.load(sys.stdin)["embeddings"], isomap.transform(points)
error = (abs(actual - reference) / (isomap.embedding_.std(axis=0) + abs(reference))).max()
print(f"largest error: {error:.1e}")
sys.exit(not error <= 1e-4)'
}
get_kernel_reason() { call_api /models/roll | get_json_field '["kernel_reason"]'; }

build_service_image
start_container $image
wait_until_ready

echo "The user is not root, a key is required, and the image's health check passes"
test "$(run_in_container id -u)" != 0
test "$(curl -s -o /dev/null -w '%{http_code}' "127.0.0.1:$port/models")" = 401
get_image_config | get_json_field '["Healthcheck"]["Test"][1:]' |
    run_in_container python -c 'import json, subprocess, sys; subprocess.check_call(json.load(sys.stdin))'

echo "An uploaded model embeds as scikit-learn does"
run_python_in_container 'pickle.dump(isomap, sys.stdout.buffer)' > "$work_directory/roll.pkl"
run_python_in_container 'np.savetxt(sys.stdout, points, delimiter=",")' > "$work_directory/points.csv"
call_api /models -F "file=@$work_directory/roll.pkl" | get_json_field '["name"]'
check_embeddings

echo "The CPU kernels compile, and embed as scikit-learn does"
for _ in {1..300}; do
    [[ $(get_kernel_reason) == *"being compiled"* ]] || break
    sleep 2
    call_api '/embed?model=roll' --data '[[1, 2, 3]]' -H 'Content-Type: application/json' -o /dev/null
done
kernel_reason=$(get_kernel_reason)
echo "kernel_reason: $kernel_reason"
test "$kernel_reason" = null
check_embeddings

echo "Fitting works, which compiles code at run time"
run_in_container sh -c 'cat > /tmp/points.csv && isomap fit /tmp/points.csv -o /tmp/fitted.isomap' \
    < "$work_directory/points.csv"

size=$(run_in_container du -smx / 2> /dev/null | cut -f1) || true # Some directories are unreadable.
stop_container
container=

echo "A baked model is served without a conversion, and its image holds no key"
mkdir "$work_directory/models"
cp "$work_directory/roll.pkl" "$work_directory/models"
build_image --build-arg BASE=$image -f "$PWD/deploy/baked.Dockerfile" -t $baked_image "$work_directory/models"
start_time=$(date +%s.%N)
start_container $baked_image
wait_until_ready
check_embeddings
run_in_container test ! -e /store/key
rewritten_files=$(run_in_container find /store/models -type f -newermt "@$start_time")
test -z "$rewritten_files"

echo "Passed. The image's files take $size MiB."
