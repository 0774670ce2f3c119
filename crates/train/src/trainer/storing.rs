//! The kept tiles, to and from sealed sections.

use std::io::Write;
use std::path::Path;

use cloister_vault::{Key, Kind, Reader, Writer};
use ring::digest::{Context, SHA256};

use super::{Job, Learner};
use crate::program::{NONE, Piece};
use crate::state::State;
use crate::{Error, Report};

/// A parameter's values, or one of its moments.
struct List<'a> {
    pieces: &'a [Piece],
    which: usize,
}

impl Job {
    /// What a step changes, in the order of the state's sections after the first.
    fn changing(&self) -> impl Iterator<Item = List<'_>> {
        let parameters = self.network.parameters.iter().zip(&self.kept.pieces);
        parameters.filter(|(parameter, _)| self.network.layers[parameter.layer].learns).flat_map(
            |(_, pieces)| {
                (0..3)
                    .filter(|&which| pieces[0].tiles[which] != NONE)
                    .map(|which| List { pieces, which })
            },
        )
    }

    pub(super) fn state_sections(&self) -> Vec<u64> {
        let lists =
            self.changing().map(|list| list.pieces.iter().map(|piece| 4 * piece.stored).sum());
        [Report::new(self.settings.steps).encode().len()]
            .into_iter()
            .chain(lists)
            .map(|len| len as u64)
            .collect()
    }
}

impl Learner {
    /// From the last commit, or else from the start. Frozen layers are always the model's.
    pub(super) fn restore(&mut self, last: Option<&Reader>) -> Result<(), Error> {
        let (job, mut buffer) = (&self.job, self.job.buffer());
        let mut load = |list: List, from: Option<(&Reader, usize)>| {
            let mut start = 0;
            list.pieces.iter().try_for_each(|piece| {
                let at = start;
                start += 4 * piece.stored as u64;
                self.machine.set(piece.tiles[list.which], |bytes| match from {
                    Some((reader, section)) => Ok(reader.read_range(
                        section,
                        at,
                        &mut bytes[..4 * piece.stored],
                        &mut buffer,
                    )?),
                    None => Ok(()),
                })
            })
        };
        for (list, section) in
            job.changing().zip(1..).filter(|(list, _)| last.is_some() || list.which > 0)
        {
            load(list, last.map(|reader| (reader, section)))?;
        }
        for (parameter, pieces) in job.network.parameters.iter().zip(&job.kept.pieces) {
            if last.is_none() || !job.network.layers[parameter.layer].learns {
                load(List { pieces, which: 0 }, Some((&job.start, parameter.section)))?;
            }
        }
        Ok(())
    }

    /// Says whether the commit's could be read.
    pub(super) fn restore_report(&mut self, last: &Reader) -> Result<bool, Error> {
        let mut bytes = self.report.encode();
        last.read(0, 0, &mut bytes)?;
        let report =
            Report::decode(&bytes).filter(|report| report.steps[1] == self.job.settings.steps);
        Ok(report.map(|report| self.report = report).is_some())
    }

    pub(super) fn save(&mut self, state: &mut State) -> Result<(), Error> {
        state.save(|sink| {
            sink.write(&self.report.encode())?;
            for List { pieces, which } in self.job.changing() {
                for piece in pieces {
                    sink.write(&self.machine.get(piece.tiles[which])?[..4 * piece.stored])?;
                }
            }
            Ok(())
        })
    }

    /// Writes the model as it is now, and notes the SHA-256 of its sections. `path` is what errors
    /// call the sink.
    pub fn export<Sink: Write>(
        &mut self,
        sink: Sink,
        path: &Path,
        key: &Key,
    ) -> Result<Sink, Error> {
        self.job.model.problem_type = self.job.problem_type();
        let (job, mut hash) = (&self.job, Context::new(&SHA256));
        let lens = job.model.section_lens()?;
        let mut writer =
            Writer::start(sink, path, key, Kind::Model.into(), &job.model.encode()?, &lens)?;
        let mut write = |bytes: &[u8]| {
            hash.update(bytes);
            writer.write(bytes)
        };
        let mut sources = vec![None; lens.len()];
        job.network
            .parameters
            .iter()
            .zip(&job.kept.pieces)
            .for_each(|(parameter, pieces)| sources[parameter.section] = Some(pieces));
        for (section, pieces) in sources.into_iter().enumerate() {
            match pieces {
                Some(pieces) => {
                    for piece in pieces {
                        write(&self.machine.get(piece.tiles[0])?[..4 * piece.stored])?;
                    }
                }
                None => job.start.stream(section, &mut job.buffer(), &mut write)?,
            }
        }
        self.report.weights_sha256 = hash.finish().as_ref().try_into().ok();
        Ok(writer.into_sink())
    }
}
