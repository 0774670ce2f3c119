//! Random changes to training images. They are derived from the seed and the example's position in
//! the run, so a checkpoint needs no random state.

use std::fmt;
use std::str::FromStr;

use cloister_graph::splitmix64;

/// By default, a crop moves the image by up to this part of its side: 4 pixels of 32.
const CROP_DIVISOR: usize = 8;
const COLOUR_STRENGTH: f32 = 0.2;
/// The weights of red, green and blue in a pixel's grey value (ITU-R BT.601).
const LUMA: [f32; 3] = [0.2989, 0.587, 0.114];
/// Keeps these draws apart from those for shuffling and dropout.
const STREAM: u64 = u64::MAX;

/// What `--augment` asks for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Augmentation {
    /// The largest shift in pixels, if it is not the default.
    crop: Option<Option<usize>>,
    flip: bool,
    /// How far the factors of brightness, contrast and saturation may be from one.
    colour: Option<f32>,
}

/// The changes to one image.
pub(crate) struct Variation {
    /// Where the crop starts in the stored image, down and across.
    shift: [isize; 2],
    is_flipped: bool,
    /// The factors of brightness, contrast and saturation.
    colour: Option<[f32; 3]>,
}

/// An image as it is stored. `value` takes a channel and the index of a pixel.
pub(crate) struct StoredImage<F> {
    pub channels: usize,
    pub sides: [usize; 2],
    /// The value of a white pixel.
    pub white: f32,
    pub value: F,
}

impl Augmentation {
    /// Says what is wrong, if it does not suit images of these `sides`.
    pub fn check(&self, sides: [usize; 2], has_colours: bool) -> Result<(), String> {
        let shortest = sides[0].min(sides[1]);
        if *self != Self::default() && shortest < 2 {
            Err("--augment is for models that take images; leave it out".into())
        } else if self.crop.flatten().is_some_and(|most| most >= shortest) {
            Err(format!("--augment crop must be below {shortest}, the images' shorter side"))
        } else if self.colour.is_some() && !has_colours {
            Err("--augment colour needs pixels of uint8, or photos, in 1 or 3 channels".into())
        } else {
            Ok(())
        }
    }

    /// The changes to the example at `position`, unless nothing is ever changed.
    pub fn draw(&self, seed: u64, position: u64, sides: [usize; 2]) -> Option<Variation> {
        let key = splitmix64(splitmix64(seed, STREAM), position);
        let shift = |axis: usize| {
            let usual = sides[axis].div_ceil(CROP_DIVISOR);
            let most = self.crop.map_or(0, |most| most.unwrap_or(usual));
            (splitmix64(key, axis as u64) % (2 * most as u64 + 1)) as isize - most as isize
        };
        let signed = |nth| (splitmix64(key, nth) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        (*self != Self::default()).then(|| Variation {
            shift: [0, 1].map(shift),
            is_flipped: self.flip && splitmix64(key, 2) >> 63 == 1,
            colour: self.colour.map(|strength| [3, 4, 5].map(|nth| 1.0 + strength * signed(nth))),
        })
    }
}

impl Variation {
    /// Calls `store` with each channel, pixel index and value of the changed image.
    ///
    /// The formulas are those of torchvision: `ColorJitter` in a fixed order, then `RandomCrop`
    /// with a black border, then `RandomHorizontalFlip`.
    pub fn apply(
        &self,
        image: &StoredImage<impl Fn(usize, usize) -> f32>,
        mut store: impl FnMut(usize, usize, f32),
    ) {
        let [height, width] = image.sides;
        let colours = self.colour.map(|factors| (factors, image.mean_grey(factors[0])));
        for pixel in 0..height * width {
            let (y, x) = (pixel / width, pixel % width);
            let x = if self.is_flipped { width - 1 - x } else { x };
            let [y, x] =
                [(y, 0), (x, 1)].map(|(at, axis)| at.wrapping_add_signed(self.shift[axis]));
            let source = (y < height && x < width).then(|| y * width + x);
            let changed = source.zip(colours).map(|(at, colours)| image.recoloured(at, colours));
            for channel in 0..image.channels {
                let plain = || source.map_or(0.0, |at| (image.value)(channel, at));
                store(channel, pixel, changed.map_or_else(plain, |rgb| rgb[channel]));
            }
        }
    }
}

impl<F: Fn(usize, usize) -> f32> StoredImage<F> {
    fn brightened(&self, pixel: usize, factor: f32) -> [f32; 3] {
        [0, 1, 2]
            .map(|channel| self.blend((self.value)(channel % self.channels, pixel), 0.0, factor))
    }

    fn mean_grey(&self, brightness: f32) -> f32 {
        let pixels = self.sides[0] * self.sides[1];
        let greys =
            (0..pixels).map(|pixel| f64::from(self.grey(self.brightened(pixel, brightness))));
        (greys.sum::<f64>() / pixels as f64) as f32
    }

    fn recoloured(&self, pixel: usize, (factors, mean): ([f32; 3], f32)) -> [f32; 3] {
        let [brightness, contrast, saturation] = factors;
        let rgb = self.brightened(pixel, brightness).map(|value| self.blend(value, mean, contrast));
        rgb.map(|value| self.blend(value, self.grey(rgb), saturation))
    }

    fn grey(&self, [red, green, blue]: [f32; 3]) -> f32 {
        if self.channels == 1 { red } else { LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue }
    }

    fn blend(&self, value: f32, other: f32, factor: f32) -> f32 {
        (factor * value + (1.0 - factor) * other).clamp(0.0, self.white)
    }
}

impl FromStr for Augmentation {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut all = Self::default();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let lower = entry.to_ascii_lowercase();
            let (name, amount) =
                lower.split_once(':').map_or((&*lower, None), |(a, b)| (a, Some(b)));
            let strength = amount.map_or(Some(COLOUR_STRENGTH), |text| text.parse().ok());
            match (name, amount.map(str::parse).transpose(), strength) {
                ("crop", Ok(most @ (None | Some(1..))), _) if all.crop.is_none() => {
                    all.crop = Some(most)
                }
                ("flip", Ok(None), _) if !all.flip => all.flip = true,
                ("colour" | "color", _, Some(0.0..=1.0)) if all.colour.is_none() => {
                    all.colour = strength
                }
                _ => {
                    return Err(format!(
                        "--augment cannot take {entry:?}; give each of crop, flip and colour at most \
                         once. In crop:PIXELS, the number is at least 1, and in colour:STRENGTH from 0 to 1"
                    ));
                }
            }
        }
        Ok(all)
    }
}

/// One spelling for each meaning, so that a checkpoint resumes under any other.
impl fmt::Display for Augmentation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let entries = [
            self.crop.map(|most| most.map_or("crop".into(), |most| format!("crop:{most}"))),
            self.flip.then(|| "flip".into()),
            self.colour.map(|strength| format!("colour:{strength}")),
        ];
        f.write_str(&Vec::from_iter(entries.into_iter().flatten()).join(","))
    }
}
