//! Runs each target on repeatable mutations of its seed files. `CLOISTER_MUTATIONS` sets how many.

use std::{env, fs, panic};

const MAX_ALLOCATED_BYTES: u64 = 48 << 20;
const EDGES: &[&[u8]] = &[
    &[0],
    &[1],
    &[2],
    &[0x7f],
    &[0xff],
    &[0xff; 4],
    &[0xff, 0xff, 0xff, 0x7f],
    b"-1",
    b"0",
    b"99999",
];

struct Rng(u64);

impl Rng {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit.max(1)
    }

    fn mutate(&mut self, data: &mut Vec<u8>) {
        let (at, other) = (self.below(data.len()), self.below(data.len()));
        let end = |start: usize, len: usize| data.len().min(start + len);
        let (replaced, new) = match self.below(8) {
            0 => (at..end(at, 1 << self.below(14)), Vec::new()),
            1 => (at..at, data[other..end(other, self.below(40))].to_vec()),
            2 => (at..end(at, 1), vec![self.below(256) as u8]),
            3 | 4 => (
                at..end(at, 1),
                vec![data.get(at).unwrap_or(&0).wrapping_add([1, 255][self.below(2)])],
            ),
            _ => {
                let edge = EDGES[self.below(EDGES.len())];
                (at..end(at, edge.len()), edge.to_vec())
            }
        };
        data.splice(replaced, new);
    }
}

/// Runs `target` on `count` inputs from `next`, and returns how many it accepted.
fn check(
    name: &str,
    target: fn(&[u8]) -> bool,
    count: usize,
    mut next: impl FnMut(&mut Rng) -> Vec<u8>,
) -> usize {
    let count = env::var("CLOISTER_MUTATIONS").map_or(count, |count| count.parse().unwrap());
    let is_accepted = |&case: &usize| {
        let (data, mut outcome) =
            (next(&mut Rng((case as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))), None);
        let allocated =
            allocation_counter::measure(|| outcome = panic::catch_unwind(|| target(&data)).ok());
        if outcome.is_none() || allocated.bytes_max > MAX_ALLOCATED_BYTES {
            let path = format!("{}/{name}-{case}", env!("CARGO_TARGET_TMPDIR"));
            fs::write(&path, &data).unwrap();
            panic!("{path} makes it panic, or allocate {} bytes", allocated.bytes_max);
        }
        outcome == Some(true)
    };
    (0..count).filter(is_accepted).count()
}

fn mutations(name: &str, target: fn(&[u8]) -> bool) {
    let folder = fs::read_dir(format!("seeds/{name}")).unwrap();
    let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let seeds: Vec<Vec<u8>> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    for (path, seed) in paths.iter().zip(&seeds) {
        assert_eq!(target(seed), !path.to_string_lossy().ends_with(".refused"), "{path:?}");
    }
    check(name, target, 3000, |rng| {
        let mut data = seeds[rng.below(seeds.len())].clone();
        (0..1 << rng.below(3)).for_each(|_| rng.mutate(&mut data));
        data
    });
}

macro_rules! mutated {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            mutations(stringify!($name), cloister_fuzz::$name);
        }
    )*};
}

mutated!(arrays, container, darknet, data, description, onnx, request, texts, tflite);
mutated!(chats, evidence, generation, gguf, openai, safetensors, template, tokenizer);

#[test]
fn operators() {
    let bytes = |rng: &mut Rng| (0..256).map(|_| rng.below(256) as u8).collect();
    assert!(check("operators", cloister_fuzz::operators, 12_000, bytes) > 300);
}
