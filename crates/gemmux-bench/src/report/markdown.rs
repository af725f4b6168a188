//! The per-shape table of the docs.

use super::results::{Report, Row, Series, distinct, shapes};

/// Names come from the user's list of shapes, and must stay text.
fn escaped(text: &str) -> String {
    let escape = |letter: char| match letter {
        '\\' | '|' | '*' | '_' | '`' | '<' | '[' | '&' | '~' => format!("\\{letter}"),
        '\n' | '\r' => " ".into(),
        _ => letter.into(),
    };
    text.chars().map(escape).collect()
}

fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

/// Each series is a column of ratios, with our rate and its share of the limit.
pub fn markdown(reports: &[Report]) -> String {
    let series: Vec<_> = reports.iter().flat_map(Report::series).collect();
    let on_cpu = series.iter().any(|series| series.rows[0].threads.is_some());
    let (unit, scale) = if on_cpu { ("GFLOP/s", 1.0) } else { ("TFLOP/s", 1e-3) };
    let cell = |row: &Row| {
        let Some(ours) = &row.ours else { return "failed".into() };
        let ratio = row.ratio().map_or("no peer".into(), |ratio| format!("{ratio:.2}x"));
        let limit = row.percent_of_limit().map_or_else(String::new, |p| format!(", {p:.0}%"));
        format!("{ratio} ({}{limit})", three_digits(row.gigaflops(ours) * scale))
    };
    let line = |name: &str, sizes: &str, cell: &dyn Fn(&Series<'_>) -> Option<String>| {
        let cells: Vec<_> = series.iter().map(|series| cell(series).unwrap_or_default()).collect();
        format!("| {name} | {sizes} | {} |\n", cells.join(" | "))
    };
    let mean = |name: &str, suite: Option<&str>| {
        line(&format!("**{name}**"), "geometric mean, median, worst", &|series| {
            let mean = series.mean(suite)?;
            Some(format!("**{:.2}x**, {:.2}x, {:.2}x", mean.geometric, mean.median, mean.lowest))
        })
    };

    let mut table = format!("Speed over the best peer's (our {unit}, share of the limit):\n\n");
    table += &line("Work", "Shape", &|series| Some(escaped(&series.title)));
    table += &line("---", "---", &|_| Some("---:".into()));
    let shapes = shapes(reports);
    for suite in distinct(shapes.iter().map(|shape| shape.suite.as_str())) {
        for shape in shapes.iter().filter(|shape| shape.suite == suite) {
            let sizes = shape.to_string().replace(':', " ");
            table += &line(&escaped(&shape.what), &sizes, &|series| series.row(shape).map(cell));
        }
        table += &mean(&escaped(suite), Some(suite));
    }
    table + &mean("all", None)
}
