//! A plan as a picture: time runs to the right, and addresses in the pool run up.

use cloister_engine::{Layer, Plan, Span};
use cloister_graph::Bytes;
use svg::Document;
use svg::node::element::{Rectangle, Text, Title};

use crate::console::printable;

const LEFT: f64 = 80.0;
const TOP: f64 = 70.0;
const WIDTH: f64 = 1100.0;
const HEIGHT: f64 = 440.0;
/// The most layers that are named below the picture, and the most characters of each.
const NAMES: usize = 40;
const NAME_LEN: usize = 28;
const TENSOR: &str = "#4c78a8";
const SCRATCH: &str = "#f2a541";

pub fn draw(name: &str, plan: &Plan, layers: &[Layer], budget: Bytes) -> String {
    let mut owners: Vec<_> = layers
        .iter()
        .flat_map(|layer| layer.steps.iter().map(move |&step| (step, layer)))
        .collect();
    owners.sort_by_key(|&(step, _)| step);
    let x = |step: usize| LEFT + WIDTH * step as f64 / owners.len().max(1) as f64;
    let y = |byte: usize| TOP + HEIGHT * (1.0 - byte as f64 / plan.working.0.max(1) as f64);
    let heading = format!(
        "{name} in {budget}: {} of working memory (drawn), {} of inputs, {} of resident weights, {} streamed",
        plan.working, plan.inputs, plan.resident, plan.streamed
    );
    let mut picture = Document::new()
        .set("viewBox", (0, 0, LEFT + WIDTH + 20.0, TOP + HEIGHT + 170.0))
        .set("font-family", "sans-serif")
        .set("font-size", 12)
        .add(Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white"))
        .add(text(&heading, LEFT, 24.0).set("font-size", 15))
        .add(area([LEFT, TOP, WIDTH, HEIGHT], "#f3f3f3"));
    for (left, colour, what) in
        [(LEFT, TENSOR, "tensors"), (LEFT + 100.0, SCRATCH, "scratch and weights in passing")]
    {
        picture =
            picture.add(area([left, 41.0, 12.0, 12.0], colour)).add(text(what, left + 18.0, 51.0));
    }
    let caption = "Steps run from left to right. A layer in bands comes once for each band.";
    picture = picture.add(text(caption, LEFT + WIDTH, 51.0).set("text-anchor", "end"));
    for Span { bytes, steps, is_scratch } in plan.spans() {
        let (left, top) = (x(*steps.start()), y(bytes.end));
        let sides = [left, top, x(steps.end() + 1) - left, y(bytes.start) - top];
        let note = format!("{}: {}", owners[*steps.start()].1.name, Bytes(bytes.len()));
        let area = area(sides, if is_scratch { SCRATCH } else { TENSOR });
        picture = picture.add(
            area.set("stroke", "white").set("stroke-width", 0.3).add(Title::new(clean(&note))),
        );
    }
    for byte in (0..=4).map(|quarter| plan.working.0 * quarter / 4) {
        picture = picture.add(
            text(&Bytes(byte).to_string(), LEFT - 6.0, y(byte) + 4.0).set("text-anchor", "end"),
        );
    }
    for &(step, layer) in owners.iter().step_by(owners.len().div_ceil(NAMES).max(1)) {
        let skipped = layer.name.chars().count().saturating_sub(NAME_LEN);
        let end: String = layer.name.chars().skip(skipped).collect();
        let turn = format!("translate({:.1} {}) rotate(-60)", x(step) + 4.0, TOP + HEIGHT + 10.0);
        picture = picture.add(
            text(&end, 0.0, 0.0)
                .set("transform", turn)
                .set("text-anchor", "end")
                .set("font-size", 10),
        );
    }
    picture.to_string() + "\n"
}

fn area(sides: [f64; 4], colour: &str) -> Rectangle {
    let sides = ["x", "y", "width", "height"].into_iter().zip(sides);
    sides.fold(Rectangle::new().set("fill", colour), |area, (name, value)| {
        area.set(name, format!("{value:.2}"))
    })
}

fn text(content: &str, x: f64, y: f64) -> Text {
    Text::new(clean(content)).set("x", x.round()).set("y", y.round())
}

/// The library escapes markup. XML cannot hold these characters in any form.
fn clean(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
