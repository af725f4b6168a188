//! Which cores share a last-level cache and a NUMA node. Such a set is a *domain*.
//!
//! It decides who computes each part of C, and never the order of a sum.

use std::fs;
use std::path::Path;

use once_cell::race::OnceBox;

use super::machine;
use crate::host::cores::{current_core, may_use_core};

/// With fewer threads than this for each domain, it is not known in which of them they run.
const MIN_THREADS_PER_DOMAIN: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Topology {
    /// The cores that the process may use in each domain. Those of one node are neighbours.
    pub domains: Vec<Vec<usize>>,
    /// The largest last-level cache of a domain.
    pub cache_bytes: usize,
    /// Whether some cores are slower than others.
    pub is_hybrid: bool,
}

/// The numbers in a list such as `0-3,8`.
fn numbers(list: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten()
}

impl Topology {
    pub fn get() -> &'static Self {
        static TOPOLOGY: OnceBox<Topology> = OnceBox::new();
        TOPOLOGY.get_or_init(|| {
            let found = Self::read(Path::new("/sys/devices/system"), may_use_core);
            let is_apple = cfg!(all(target_vendor = "apple", target_arch = "aarch64"));
            Box::new(Self {
                is_hybrid: found.is_hybrid || is_apple || machine::is_hybrid(),
                ..found
            })
        })
    }

    /// Reads Linux's description. Without one there is no domain, and all threads form one group.
    fn read(root: &Path, may_use: impl Fn(usize) -> bool) -> Self {
        let text = |path: String| {
            fs::read_to_string(root.join(path)).unwrap_or_default().trim().to_owned()
        };
        let list = |path: String| Vec::from_iter(numbers(&text(path)));
        let mut nodes = Vec::from_iter(
            list("node/online".into()).iter().map(|it| list(format!("node/node{it}/cpulist"))),
        );
        if nodes.is_empty() {
            nodes.push(list("cpu/online".into()));
        }
        let (mut domains, mut cache_bytes, mut capacities) = (Vec::new(), 0, Vec::new());
        for mut cores in nodes {
            cores.retain(|&core| may_use(core));
            while let Some(&first) = cores.first() {
                let of_cache =
                    |index: usize, name: &str| format!("cpu/cpu{first}/cache/index{index}/{name}");
                // Cores with no third level, or none that Linux knows of, count as their node.
                let last = (0..8).find(|&index| text(of_cache(index, "level")) == "3");
                let sharers = last
                    .map(|index| list(of_cache(index, "shared_cpu_list")))
                    .filter(|it| it.len() > 1);
                let kib = last.and_then(|index| {
                    text(of_cache(index, "size")).strip_suffix('K')?.parse::<usize>().ok()
                });
                let is_inside = |core: &mut usize| {
                    *core == first || sharers.as_ref().is_none_or(|it| it.contains(core))
                };
                let domain = Vec::from_iter(cores.extract_if(.., is_inside));
                capacities.extend(
                    [first, domain[domain.len() - 1]]
                        .map(|it| text(format!("cpu/cpu{it}/cpu_capacity"))),
                );
                cache_bytes = cache_bytes.max(kib.unwrap_or(0) << 10);
                domains.push(domain);
            }
        }
        Self { domains, cache_bytes, is_hybrid: capacities.iter().any(|it| *it != capacities[0]) }
    }

    /// The threads that are expected in each domain, as the system spreads them evenly over the cores.
    /// Few threads form a single group.
    pub fn share_out(&self, threads: usize) -> Vec<usize> {
        if self.domains.len() < 2 || threads < MIN_THREADS_PER_DOMAIN * self.domains.len() {
            return vec![threads];
        }
        let (all, mut before) = (self.domains.iter().map(Vec::len).sum::<usize>(), 0);
        let share = |cores: &Vec<usize>| {
            before += cores.len();
            before * threads / all - (before - cores.len()) * threads / all
        };
        self.domains.iter().map(share).collect()
    }

    /// The domain in which this thread runs now. Threads are not pinned, so it is only a good guess.
    pub fn of_this_thread(&self) -> usize {
        let domain_of = |core| self.domains.iter().position(|it| it.binary_search(&core).is_ok());
        current_core().and_then(domain_of).unwrap_or(0)
    }
}

#[cfg(test)]
impl Topology {
    /// A machine whose domains have these numbers of cores.
    pub fn described(cores: &[usize], cache_mib: usize) -> Self {
        let mut numbers = 0..;
        let domains = cores.iter().map(|&count| numbers.by_ref().take(count).collect()).collect();
        Self { domains, cache_bytes: cache_mib << 20, is_hybrid: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each cache and each node is a list of its cores.
    fn read(caches: &[&str], nodes: &[&str], may_use: fn(usize) -> bool) -> Topology {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), format!("{text}\n")).unwrap();
        };
        write("cpu/online".into(), &caches.join(","));
        for (cache, core) in caches.iter().flat_map(|it| numbers(it).map(move |core| (it, core))) {
            for (name, text) in [("level", "3"), ("size", "32768K"), ("shared_cpu_list", cache)] {
                write(format!("cpu/cpu{core}/cache/index3/{name}"), text);
            }
        }
        for (index, cores) in nodes.iter().enumerate() {
            write("node/online".into(), &format!("0-{index}"));
            write(format!("node/node{index}/cpulist"), cores);
        }
        Topology::read(root.path(), may_use)
    }

    #[test]
    fn a_domain_is_the_usable_cores_of_one_cache_within_one_node() {
        let chiplets = read(&["0-1,6-7", "2-3", "4-5"], &["0-1,4-7", "2-3", ""], |_| true);
        assert_eq!(chiplets.domains, [vec![0, 1, 6, 7], vec![4, 5], vec![2, 3]]);
        assert_eq!((chiplets.cache_bytes, chiplets.is_hybrid), (32 << 20, false));
        assert_eq!(
            [8, 13, 5].map(|it| chiplets.share_out(it)),
            [vec![4, 2, 2], vec![6, 3, 4], vec![5]]
        );
        assert_eq!(read(&["0-3"], &["0-1", "2-3"], |_| true).domains, [[0, 1], [2, 3]]);
        assert_eq!(read(&["0-1", "2-3"], &[], |core| core > 1).domains, [[2, 3]]);
        assert_eq!(read(&["0", "1"], &[], |_| true).domains, [[0, 1]]);
        assert_eq!(read(&[], &[], |_| true).share_out(9), [9]);
    }
}
