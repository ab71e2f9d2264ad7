//! How much memory a new engine could take, on the host and within this process's cgroups.

use std::fs;
use std::path::Path;

use procfs_core::process::Status;
use procfs_core::{FromRead, ProcessCGroup, ProcessCGroups};

/// What another engine has reserved but not used yet.
pub struct Promise {
    cgroups: Vec<ProcessCGroup>,
    bytes: u64,
}

impl Promise {
    pub fn new(pid: u32, bytes: u64) -> Self {
        Self { cgroups: cgroups(format!("/proc/{pid}/cgroup").as_ref()), bytes }
    }
}

/// What a process has in RAM, in bytes.
#[derive(Default)]
pub struct Resident {
    pub anonymous: u64,
    pub shared: u64,
    pub files: u64,
}

/// `None` for a process that is gone, or has begun to exit.
pub fn resident(pid: u32) -> Option<Resident> {
    let status = Status::from_file(format!("/proc/{pid}/status")).ok()?;
    Some(Resident { anonymous: status.rssanon? << 10, shared: status.rssshmem? << 10, files: status.rssfile? << 10 })
}

#[derive(Debug, PartialEq)]
pub struct Available {
    /// With `promised_bytes` taken off.
    pub bytes: u64,
    pub promised_bytes: u64,
    /// What sets the limit.
    pub place: String,
}

/// A cgroup version's names for the same things.
struct Hierarchy {
    controller: &'static str,
    /// The lowest counts. Past `memory.high` a process is not killed, but slowed until it is of no use.
    limits: &'static [&'static str],
    usage: &'static str,
    page_cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        page_cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        page_cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The tightest limit. `None` where /proc is not mounted.
pub fn available(promises: &[Promise]) -> Option<Available> {
    available_under(Path::new("/"), promises)
}

fn available_under(root: &Path, promises: &[Promise]) -> Option<Available> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let limit = |free_bytes: u64, place, applies: &dyn Fn(&Promise) -> bool| {
        let promised_bytes = promises.iter().filter(|promise| applies(promise)).map(|promise| promise.bytes).sum();
        Available { bytes: free_bytes.saturating_sub(promised_bytes), promised_bytes, place }
    };
    let host = figure(&read("proc/meminfo".as_ref()), "MemAvailable:");
    let mut limits = Vec::from_iter(host.map(|bytes| limit(bytes, "on this machine".into(), &|_| true)));
    let ours = cgroups(&root.join("proc/self/cgroup"));
    for hierarchy in &HIERARCHIES {
        for group in hierarchy.group(&ours).into_iter().flat_map(Path::ancestors) {
            let folder = Path::new("sys/fs/cgroup").join(hierarchy.controller).join(group);
            let number = |name| read(&folder.join(name)).trim().parse::<u64>().ok();
            let lowest = hierarchy.limits.iter().copied().filter_map(number).min();
            let Some((max_bytes, used_bytes)) = lowest.zip(number(hierarchy.usage)) else { continue };
            let stat = read(&folder.join("memory.stat"));
            let reclaimable_bytes = hierarchy.page_cache.iter().filter_map(|key| figure(&stat, key)).sum();
            let free_bytes = max_bytes.saturating_sub(used_bytes.saturating_sub(reclaimable_bytes));
            let inside =
                |promise: &Promise| hierarchy.group(&promise.cgroups).is_some_and(|its| its.starts_with(group));
            limits.push(limit(free_bytes, format!("in the cgroup /{}", group.display()), &inside));
        }
    }
    limits.into_iter().min_by_key(|limit| limit.bytes)
}

impl Hierarchy {
    /// Relative to the hierarchy's root.
    fn group<'a>(&self, cgroups: &'a [ProcessCGroup]) -> Option<&'a Path> {
        let is_ours = |cgroup: &&ProcessCGroup| match self.controller {
            "" => cgroup.controllers.is_empty(),
            name => cgroup.controllers.iter().any(|controller| controller == name),
        };
        Path::new(&cgroups.iter().find(is_ours)?.pathname).strip_prefix("/").ok()
    }
}

fn cgroups(file: &Path) -> Vec<ProcessCGroup> {
    ProcessCGroups::from_file(file).map_or(Vec::new(), |cgroups| cgroups.0)
}

/// The bytes on a line such as `KEY 123` or `KEY 123 kB`. procfs has no reader for a cgroup's figures, and refuses the
/// short meminfo of some containers.
fn figure(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let number: u64 = words.next().filter(|&first| first == key).and(words.next())?.parse().ok()?;
        Some(if words.next() == Some("kB") { number * 1024 } else { number })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)], promises: &[(&str, u64)]) -> (u64, String) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let promise = |&(text, bytes): &(&str, u64)| Promise {
            cgroups: ProcessCGroups::from_read(text.as_bytes()).unwrap().0,
            bytes,
        };
        let promises = Vec::from_iter(promises.iter().map(promise));
        let found = available_under(root.path(), &promises).unwrap();
        (found.bytes, found.place)
    }

    #[test]
    fn the_host_counts_every_promise() {
        assert_eq!(available_with(&[], &[("0::/a", 400), ("0::/b", 2000)]), (100_000, "on this machine".into()));
    }

    #[test]
    fn a_parent_cgroup_limits_too_and_counts_only_its_own_engines() {
        let files = [
            ("proc/self/cgroup", "0::/slice/unit\n"),
            ("sys/fs/cgroup/slice/unit/memory.max", "max\n"),
            ("sys/fs/cgroup/slice/unit/memory.current", "10\n"),
            ("sys/fs/cgroup/slice/memory.max", "9000\n"),
            ("sys/fs/cgroup/slice/memory.current", "5000\n"),
            ("sys/fs/cgroup/slice/memory.stat", "anon 2000\ninactive_file 2000\nactive_file 1000\n"),
        ];
        let promises = [("0::/slice/other\n", 500), ("0::/elsewhere\n", 4000)];
        assert_eq!(available_with(&files, &promises), (6500, "in the cgroup /slice".into()));
    }

    #[test]
    fn the_lower_of_memory_high_and_memory_max_counts() {
        for (high, max, expected) in [("7000", "max", 6000), ("7000", "9000", 6000), ("9000", "4000", 3000)] {
            let files = [
                ("proc/self/cgroup", "0::/unit\n"),
                ("sys/fs/cgroup/unit/memory.high", high),
                ("sys/fs/cgroup/unit/memory.max", max),
                ("sys/fs/cgroup/unit/memory.current", "1000\n"),
            ];
            assert_eq!(available_with(&files, &[]), (expected, "in the cgroup /unit".into()));
        }
    }

    #[test]
    fn version_1_cgroups_are_read() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/box\n0::/\n"),
            ("sys/fs/cgroup/memory/box/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/box/memory.usage_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/box/memory.stat", "inactive_file 7\ntotal_inactive_file 1000\n"),
        ];
        assert_eq!(available_with(&files, &[]), (5000, "in the cgroup /box".into()));
    }
}
