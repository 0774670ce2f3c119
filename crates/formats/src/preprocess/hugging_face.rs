//! `preprocessor_config.json`. What it means depends in part on the processor that it names.

use cloister_graph::{Filter, Preprocess, Resize};
use serde::Deserialize;
use serde_json::Value;

use super::{fields, zoomed};

/// Every other switch that is on is refused.
const SWITCHES: &[&str] = &[
    "do_center_crop",
    "do_convert_annotations",
    "do_convert_rgb",
    "do_flip_channel_order",
    "do_flip_channels",
    "do_normalize",
    "do_reduce_labels",
    "do_rescale",
    "do_resize",
];

/// Settings that change the tensor, unless they are off, 0 or 1.
const REFUSED: &[&str] = &[
    "ensure_multiple_of",
    "include_top",
    "keep_aspect_ratio",
    "pad_size",
    "rescale_offset",
    "size_divisibility",
    "size_divisor",
];

/// Processors with steps that their file does not show.
const OWN_STEPS: &[&str] = &["GLPN", "Levit", "Mask2Former", "MaskFormer", "Yolos"];
/// Processors that read a single number as a square, though they crop.
const SQUARE: &[&str] = &["Beit", "DeiT", "Flava"];

pub(super) fn steps(json: &Value) -> Result<Preprocess, String> {
    let kinds = ["image_processor_type", "feature_extractor_type"];
    let kind = kinds.iter().find_map(|key| json.get(key)?.as_str()).unwrap_or_default();
    let is_among = |families: &[&str]| families.iter().any(|family| kind.starts_with(family));
    let is_on = |value: &Value| match value {
        Value::Bool(on) => *on,
        other => !other.is_null() && other.as_f64().is_none_or(|number| number > 1.0),
    };
    let is_refused = |key: &str| match key {
        // These pad to the largest photo of a batch, and a batch has one.
        "do_pad" => !kind.contains("Detr"),
        _ => REFUSED.contains(&key) || (key.starts_with("do_") && !SWITCHES.contains(&key)),
    };
    let mut settings = json.as_object().into_iter().flatten();
    let refused = settings.find(|(key, value)| is_on(value) && is_refused(key));
    if let Some(step) = refused.map(|(key, _)| &key[..]).or(is_among(OWN_STEPS).then_some(kind)) {
        return Err(format!(
            "{} is not supported; give the steps in the form of docs/models.md, or send tensors",
            step.escape_debug()
        ));
    }
    fields::<Config>(json)?.steps(is_among(SQUARE))
}

#[derive(Deserialize)]
struct Config {
    do_resize: Option<bool>,
    size: Option<Size>,
    max_size: Option<u32>,
    crop_pct: Option<f64>,
    resample: Option<f64>,
    do_center_crop: Option<bool>,
    crop_size: Option<Size>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<Channels>,
    image_std: Option<Channels>,
    do_flip_channel_order: Option<bool>,
    do_flip_channels: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a number, a height and a width, or a shortest_edge")]
enum Size {
    Edge(u32),
    Pair([u32; 2]),
    Sides { height: u32, width: u32 },
    Shortest { shortest_edge: u32, longest_edge: Option<u32> },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or one for each channel")]
enum Channels {
    All(f64),
    Each(Vec<f64>),
}

impl Size {
    fn sides(self) -> [u32; 2] {
        match self {
            Self::Edge(edge) | Self::Shortest { shortest_edge: edge, .. } => [edge; 2],
            Self::Pair([height, width]) | Self::Sides { height, width } => [height, width],
        }
    }
}

impl Config {
    fn geometry(&self, is_square: bool) -> (Resize, Option<[u32; 2]>) {
        let crop = self.crop_size.filter(|_| self.do_center_crop != Some(false)).map(Size::sides);
        let proportional = |edge, longest: Option<u32>| match longest.or(self.max_size) {
            Some(longest) => (Resize::Bounded([edge, longest]), crop),
            None => (Resize::ShortestEdge(edge), crop),
        };
        match (self.size.filter(|_| self.do_resize != Some(false)), self.crop_pct) {
            (None, _) => (Resize::None, crop),
            // ConvNeXt's processor, which the ResNets use too, crops only below 384 pixels.
            (Some(size), Some(share)) if size.sides()[0] < 384 => zoomed(size.sides(), share),
            (Some(Size::Shortest { shortest_edge, longest_edge }), None) => {
                proportional(shortest_edge, longest_edge)
            }
            (Some(Size::Edge(edge)), None)
                if !is_square && (crop.is_some() || self.max_size.is_some()) =>
            {
                proportional(edge, None)
            }
            (Some(size), _) => (Resize::Exact(size.sides()), crop),
        }
    }

    fn steps(self, is_square: bool) -> Result<Preprocess, String> {
        let filter = match self.resample.unwrap_or(2.0) {
            0.0 => Filter::Nearest,
            1.0 => Filter::Lanczos,
            2.0 => Filter::Bilinear,
            3.0 => Filter::Bicubic,
            other => return Err(format!("resample {other} is not supported; use 0 to 3")),
        };
        let plain = Preprocess::new(self.geometry(is_square), filter);
        let bgr = self.do_flip_channel_order.or(self.do_flip_channels) == Some(true);
        // MobileViT's processor, which flips, has no normalisation.
        let normalizes = self.do_normalize.unwrap_or(!bgr);
        let channels = |given, neutral| match given {
            _ if !normalizes => vec![neutral],
            Some(Channels::Each(values)) => values,
            Some(Channels::All(value)) => vec![value],
            None => vec![0.5],
        };
        let (mean, std) = (channels(self.image_mean, 0.0), channels(self.image_std, 1.0));
        let factor = self.rescale_factor.unwrap_or(plain.scale);
        let scale = if self.do_rescale == Some(false) { 1.0 } else { factor };
        Ok(Preprocess { bgr, scale, mean, std, ..plain })
    }
}
