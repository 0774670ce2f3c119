//! Draws a run's loss against its steps.

use cloister_chart::{Axis, BLUE, Chart, GREEN, RED};
use cloister_train::Report;

const TICKS: u8 = 5;

pub(super) fn draw(report: &Report) -> String {
    let points: Vec<_> = report.points().filter(|point| point.score.loss.is_finite()).collect();
    let validations = points.iter().filter_map(|point| {
        Some((point.step, point.validation.filter(|score| score.loss.is_finite())?))
    });
    let scores = points.iter().map(|point| point.score).chain(validations.clone().map(|it| it.1));
    let highest = f64::from(scores.map(|score| score.loss).fold(0.0, f32::max));
    let steps = report.steps[1];

    let mut chart = Chart::new(800.0, 320.0, Axis::linear(steps as f64), Axis::linear(highest));
    chart.x_label("step");
    chart.legend(&[("training loss", BLUE), ("validation loss", GREEN), ("restart", RED)]);
    for tick in 0..=TICKS {
        let loss = highest * f64::from(tick) / f64::from(TICKS);
        let is_plain = (0.01..1e4).contains(&highest);
        chart.y_tick(loss, &if is_plain { format!("{loss:.3}") } else { format!("{loss:.1e}") });
        let step = steps * u64::from(tick) / u64::from(TICKS);
        chart.x_tick(step as f64, &step.to_string());
    }
    for point in points.iter().filter(|point| point.restarts > 0) {
        chart.event(point.step as f64, RED, "restart");
    }
    chart.curve(points.iter().map(|point| (point.step as f64, point.score.loss.into())), BLUE);
    for (step, score) in validations {
        let accuracy = score.accuracy.map(|share| format!(", accuracy {:.1}%", 100.0 * share));
        let tooltip = format!("step {step}: loss {}{}", score.loss, accuracy.unwrap_or_default());
        chart.dot((step as f64, score.loss.into()), GREEN, &tooltip);
    }
    chart.finish()
}
