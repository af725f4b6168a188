//! The partition on described machines. Its traffic and balance are modelled here, not timed.

use super::{Granularity, Partition, Task};
use crate::backend::cpu::topology::Topology;

const GRANULARITY: Granularity = Granularity { rows: 6, cols: 64, extra_rows: 8, extra_cols: 4 };

/// Each machine, with the speed of each of its cores.
fn machines() -> [(&'static str, Topology, Vec<f64>); 6] {
    let even = |name, cores: &[usize]| {
        (name, Topology::described(cores, 32), vec![1.0; cores.iter().sum()])
    };
    let laptop = Topology { is_hybrid: true, ..Topology::described(&[14], 24) };
    [
        even("a desktop", &[8, 8]),
        ("a hybrid laptop", laptop, [[1.0; 6].as_slice(), &[0.4; 8]].concat()),
        even("a two-socket EPYC", &[8; 24]),
        even("a Graviton", &[64]),
        even("a prime number of chiplets", &[6; 11]),
        even("a container with parts of chiplets", &[8, 8, 4, 2]),
    ]
}

fn partition(sizes: [usize; 3], threads: usize, topology: &Topology) -> Partition {
    Partition::new((sizes, false), GRANULARITY, (threads, topology), 1e11)
}

fn tasks_of(partition: &Partition) -> Vec<Vec<Task>> {
    let of_group = |it: &crate::backend::cpu::pool::Group| {
        it.tasks.clone().map(|index| partition.get(index).0).collect()
    };
    partition.groups.iter().map(of_group).collect()
}

fn area(task: &Task) -> f64 {
    (task.batch.len() * task.rows.len() * task.cols.len()) as f64
}

/// Squares, the layers of models, and products that are long in one axis or in their batch. A small
/// product is not cut, so a batch needs ten for each core to end within a tenth.
const LARGE: [[usize; 3]; 8] = [
    [1, 4096, 4096],
    [1, 8192, 8192],
    [1, 3001, 5003],
    [1, 2048, 14336],
    [1, 50_257, 768],
    [1, 100_000, 3],
    [1, 4, 262_144],
    [2000, 64, 64],
];

#[test]
fn tasks_cover_each_element_once() {
    let sizes = [[1, 1, 1], [1, 100, 700], [3, 37, 130], [50, 7, 5], [1, 500, 1300], [1, 5, 5000]];
    for (sizes @ [batch, m, n], (name, topology, _)) in
        sizes.into_iter().flat_map(|it| machines().map(|of| (it, of)))
    {
        for threads in [1, 2, 3, 7, 9, 64, 192] {
            let (partition, mut visits) =
                (partition(sizes, threads, &topology), vec![0; batch * m * n]);
            assert!(partition.groups.iter().map(|it| it.threads).sum::<usize>() <= threads);
            assert!(partition.groups.iter().all(|it| it.threads > 0 || it.tasks.is_empty()));
            for Task { batch, rows, cols } in tasks_of(&partition).concat() {
                assert!(rows.start % GRANULARITY.rows == 0 && cols.start % GRANULARITY.cols == 0);
                for row in batch.flat_map(|index| rows.clone().map(move |row| index * m + row)) {
                    visits[row * n..][cols.clone()].iter_mut().for_each(|count| *count += 1);
                }
            }
            assert!(visits.iter().all(|&count| count == 1), "{sizes:?} on {threads} of {name}");
        }
    }
}

/// Each domain reads from memory the rows of A and the columns of B that its tasks touch. No shape
/// with a domain's share of C's area touches fewer than the one nearest to a square.
#[test]
fn the_traffic_from_memory_exceeds_its_lower_bound_by_a_tenth_at_most() {
    for (sizes @ [batch, m, n], (name, topology, speeds)) in
        LARGE.into_iter().flat_map(|it| machines().map(|of| (it, of)))
    {
        let lines = |tasks: &Vec<Task>| {
            let mut is_read = vec![false; batch * (m + n)];
            for (task, first) in
                tasks.iter().flat_map(|it| it.batch.clone().map(move |index| (it, index * (m + n))))
            {
                is_read[first..][task.rows.clone()].fill(true);
                is_read[first + m..][task.cols.clone()].fill(true);
            }
            is_read.into_iter().filter(|&it| it).count() as f64
        };
        let fewest = |cores: &Vec<usize>| {
            let (m, n) = (m as f64, n as f64);
            let share = (batch * cores.len()) as f64 / speeds.len() as f64;
            let area = m * n * share.min(1.0);
            let rows = area.sqrt().max(area / n).min(m);
            share.max(1.0) * (rows + area / rows)
        };
        let traffic: f64 =
            tasks_of(&partition(sizes, speeds.len(), &topology)).iter().map(lines).sum();
        let ratio = traffic / topology.domains.iter().map(fewest).sum::<f64>();
        assert!(ratio <= 1.1, "{sizes:?} on {name} moves {ratio:.2} times the bound");
    }
}

/// Each core takes its own domain's next task when it is free, and then any other's.
#[test]
fn the_cores_are_busy_for_nine_tenths_of_the_time() {
    for (sizes, (name, topology, speeds)) in
        LARGE.into_iter().flat_map(|it| machines().map(|of| (it, of)))
    {
        let mut tasks = tasks_of(&partition(sizes, speeds.len(), &topology));
        let (ideal, mut ends) = (
            tasks.iter().flatten().map(area).sum::<f64>() / speeds.iter().sum::<f64>(),
            vec![0.0_f64; speeds.len()],
        );
        while tasks.iter().any(|it| !it.is_empty()) {
            let core =
                (0..ends.len()).min_by(|&one, &other| ends[one].total_cmp(&ends[other])).unwrap();
            let own = topology.domains.iter().position(|it| it.contains(&core)).unwrap();
            let group = (0..tasks.len())
                .map(|it| (own + it) % tasks.len())
                .find(|&it| !tasks[it].is_empty());
            ends[core] += area(&tasks[group.unwrap()].remove(0)) / speeds[core];
        }
        let ratio = ends.into_iter().fold(0.0, f64::max) / ideal;
        assert!(ratio <= 1.1, "{sizes:?} on {name} takes {ratio:.2} times an even share");
    }
}
