# Sourced by cluster, which sets $work and $cache.
# shellcheck shell=bash disable=SC2154

# Keeps the kernel and the few modules needed. Nothing is installed.
fill_cache() {
    local package version module tree=$work/kernel
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
    [[ $package ]] || die "no kernel package is known: run apt-get update"
    version=${package#linux-image-}
    (cd "$work" && apt-get download "$package") >"$work/apt.log" 2>&1 ||
        die "cannot download $package: $(cat "$work/apt.log")"
    dpkg -x "$work/$package"_*.deb "$tree"
    depmod -b "$tree" "$version"
    rm -rf "$cache/modules"
    mkdir "$cache/modules"
    # rdma_rxe asks for crc32 only when a link is added, so name it here.
    modprobe -C /dev/null -d "$tree" -S "$version" --show-depends -a \
        virtio_pci virtio_net 9pnet_virtio 9p overlay crc32_generic \
        rdma_rxe rdma_ucm sch_netem |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' >"$work/modules"
    while read -r module; do
        cp "$module" "$cache/modules/"
        echo "${module##*/}"
    done <"$work/modules" >"$cache/modules/order"
    cp "$tree/boot/vmlinuz-$version" "$cache/vmlinuz.new"
    mv "$cache/vmlinuz.new" "$cache/vmlinuz"
    rm -rf "$tree" "$work"/*.deb
}
