//! A run's loss as a picture.

use cloister_train::Report;
use svg::Document;
use svg::node::element::{Circle, Line, Polyline, Rectangle, Text, Title};

const LEFT: f32 = 70.0;
const TOP: f32 = 40.0;
const WIDTH: f32 = 800.0;
const HEIGHT: f32 = 320.0;
const TICKS: u8 = 5;
const TRAINING: &str = "#4c78a8";
const VALIDATION: &str = "#2a9d5c";
const RESTART: &str = "#e45756";

pub(super) fn draw(report: &Report) -> String {
    let points: Vec<_> = report.points().filter(|point| point.score.loss.is_finite()).collect();
    let validations = || {
        points.iter().filter_map(|point| {
            Some((point.step, point.validation.filter(|score| score.loss.is_finite())?))
        })
    };
    let losses = points
        .iter()
        .map(|point| point.score.loss)
        .chain(validations().map(|(_, score)| score.loss));
    let (most, steps) = (losses.fold(f32::MIN_POSITIVE, f32::max), report.steps[1]);
    let (x, y) = (
        |step: u64| LEFT + WIDTH * step as f32 / steps as f32,
        |loss: f32| TOP + HEIGHT * (1.0 - loss / most),
    );
    let text = |text: String, x: f32, y: f32| Text::new(text).set("x", x).set("y", y);
    let line = |[x1, y1, x2, y2]: [f32; 4], colour| {
        Line::new().set("x1", x1).set("y1", y1).set("x2", x2).set("y2", y2).set("stroke", colour)
    };

    let mut picture = Document::new()
        .set("viewBox", (0, 0, LEFT + WIDTH + 30.0, TOP + HEIGHT + 50.0))
        .set("font-family", "sans-serif")
        .set("font-size", 12)
        .add(Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white"))
        .add(text("step".into(), LEFT + WIDTH / 2.0, TOP + HEIGHT + 40.0));
    for (place, name, colour) in [
        (0.0, "training loss", TRAINING),
        (110.0, "validation loss", VALIDATION),
        (230.0, "restart", RESTART),
    ] {
        picture = picture.add(text(name.into(), LEFT + place, TOP - 16.0).set("fill", colour));
    }
    for tick in 0..=TICKS {
        let (loss, step) =
            (most * f32::from(tick) / f32::from(TICKS), steps * u64::from(tick) / u64::from(TICKS));
        let label =
            if (0.01..1e4).contains(&most) { format!("{loss:.3}") } else { format!("{loss:.1e}") };
        picture = picture
            .add(line([LEFT, y(loss), LEFT + WIDTH, y(loss)], "#e0e0e0"))
            .add(text(label, LEFT - 8.0, y(loss) + 4.0).set("text-anchor", "end"))
            .add(text(step.to_string(), x(step), TOP + HEIGHT + 18.0).set("text-anchor", "middle"));
    }
    for point in points.iter().filter(|point| point.restarts > 0) {
        picture = picture.add(
            line([x(point.step), TOP, x(point.step), TOP + HEIGHT], RESTART)
                .set("class", "restart")
                .set("opacity", 0.5),
        );
    }
    let curve: Vec<String> = points
        .iter()
        .map(|point| format!("{:.1},{:.1}", x(point.step), y(point.score.loss)))
        .collect();
    picture = picture.add(
        Polyline::new().set("points", curve.join(" ")).set("fill", "none").set("stroke", TRAINING),
    );
    for (step, score) in validations() {
        let right = score
            .accuracy
            .map_or(String::new(), |share| format!(", accuracy {:.1}%", 100.0 * share));
        let dot = Circle::new()
            .set("cx", x(step))
            .set("cy", y(score.loss))
            .set("r", 3.5)
            .set("fill", VALIDATION);
        picture =
            picture.add(dot.add(Title::new(format!("step {step}: loss {}{right}", score.loss))));
    }
    picture.to_string()
}
