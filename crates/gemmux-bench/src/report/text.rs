//! The table that is printed while a run goes on.

use super::results::{Measurement, Report, Row, distinct};

fn columns(cells: [&str; 12]) -> String {
    let [suite, shape, dtype, time, ours, peer, ratio, limit, errors, host, name, kernel] = cells;
    let line = format!(
        "{suite:<10}{shape:<22}{dtype:<7}{time:>10}{ours:>10}{peer:>10}{ratio:>7}{limit:>6} \
         {errors:>15} {host:>9} {name:<14} {kernel}"
    );
    line.trim_end().into()
}

pub fn heading() -> String {
    columns([
        "suite",
        "shape",
        "type",
        "our us",
        "GFLOP/s",
        "peer's",
        "ratio",
        "limit",
        "error/peer's",
        "host us",
        "peer",
        "kernel",
    ])
}

fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

fn microseconds(seconds: f64) -> String {
    let decimals = if seconds < 1e-6 { 4 } else { 2 };
    format!("{:.decimals$}", seconds * 1e6)
}

pub fn row(row: &Row) -> String {
    let both = |cell: &dyn Fn(&Measurement) -> Option<String>| {
        [&row.ours, &row.best_peer].map(|side| or_dash(side.as_ref().and_then(cell)))
    };
    let [time, _] = both(&|side| Some(microseconds(side.seconds)));
    let [rate, peer_rate] = both(&|side| Some(format!("{:.1}", row.gigaflops(side))));
    let [kernel, peer] = both(&|side| Some(side.name.clone()));
    let threads = row.threads.map_or_else(String::new, |threads| format!("/{threads}"));
    let mut lines = vec![columns([
        &row.shape.suite,
        &row.shape.to_string(),
        &format!("{}{threads}", row.dtype),
        &time,
        &rate,
        &peer_rate,
        &or_dash(row.ratio().map(|ratio| format!("{ratio:.2}"))),
        &or_dash(row.percent_of_limit().map(|percent| format!("{percent:.0}%"))),
        &both(&|side| Some(format!("{:.1e}", side.error))).join("/"),
        &both(&|side| Some(format!("{:.1}", side.host_seconds? * 1e6))).join("/"),
        &peer,
        &kernel,
    ])];
    lines.extend(row.plan_seconds.map(|seconds| format!("    planned in {seconds:.3} s")));
    let fastest = row.sweep.iter().map(|kernel| kernel.seconds).reduce(f64::min);
    lines.extend(row.sweep.iter().map(|kernel| {
        let mark = if Some(kernel.seconds) == fastest { '*' } else { ' ' };
        let predicted = or_dash(kernel.predicted_seconds.map(microseconds));
        let measured = microseconds(kernel.seconds);
        format!("  {mark} {measured:>10} us, predicted {predicted:>10}  {}", kernel.name)
    }));
    lines.extend(row.failures.iter().map(|failure| format!("    FAILED {failure}")));
    lines.extend(row.peer_failures.iter().map(|failure| format!("    peer left out: {failure}")));
    lines.join("\n") + "\n"
}

pub fn summary(report: &Report) -> String {
    let mut text = String::new();
    for series in report.series() {
        let failed = series.rows.iter().filter(|row| !row.failures.is_empty()).count();
        text += &format!("\n{}: {} shapes, {failed} failed\n", series.title, series.rows.len());
        let suites = distinct(series.rows.iter().map(|row| Some(row.shape.suite.as_str())));
        for suite in suites.into_iter().chain([None]) {
            let Some(mean) = series.mean(suite) else { continue };
            let limit =
                mean.percent_of_limit.map(|it| format!(", median share of the limit {it:.0}%"));
            text += &format!(
                "  {:<9} geometric mean {:.3}, median {:.2}, worst {:.2}, of {}{}\n",
                suite.unwrap_or("all"),
                mean.geometric,
                mean.median,
                mean.lowest,
                mean.count,
                limit.unwrap_or_default()
            );
        }
    }
    text
}
