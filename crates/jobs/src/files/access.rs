//! The tree as one program may use it.
//!
//! Rights are checked on the path that a name leads to, after every link and `..`. What a program
//! has no right to looks the same whether it exists or not.

use cloister_protocol::job::policy::{
    JobPaths, MAX_NAME_BYTES, MAX_PATH_BYTES, PolicySpec, Program, RECORDS,
};

use super::{Account, Body, Errno, Id, Tree};

const MAX_LINKS: usize = 32;

pub struct Access {
    read: JobPaths,
    write: JobPaths,
    /// Not even a right over their folder lets a program make these.
    inputs: JobPaths,
    /// What it makes is charged to this.
    account: Account,
}

/// Where a name has led.
pub struct Found {
    pub path: String,
    pub node: Option<Id>,
    /// None if the name ended in `.` or `..`.
    parent: Option<Id>,
    /// The name ended in a slash.
    wants_folder: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Opening {
    pub reads: bool,
    pub writes: bool,
    pub creates: bool,
    pub is_exclusive: bool,
    pub truncates: bool,
    pub wants_folder: bool,
    pub follows: bool,
}

impl Found {
    pub fn existing(&self) -> Result<Id, Errno> {
        self.node.ok_or(Errno::Absent)
    }

    fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl Access {
    pub fn new(terms: &PolicySpec, program: &Program, account: Account) -> Self {
        let (read, write) = (program.read.clone(), program.write.clone());
        Self { read, write, inputs: terms.inputs(), account }
    }

    /// `name` cannot lead out of `base`.
    pub fn resolve(
        &self,
        tree: &Tree,
        base: Id,
        name: &str,
        follows: bool,
    ) -> Result<Found, Errno> {
        let wants_folder = name.ends_with('/');
        let mut found =
            Found { path: tree.path(base)?, node: Some(base), parent: None, wants_folder };
        let (mut pending, floor, mut links) = (Vec::new(), found.path.len(), 0);
        push(&mut pending, name)?;
        while let Some(name) = pending.pop() {
            let at = found.existing()?;
            let folder = tree.folder(at)?;
            found.parent = None;
            if name == ".." {
                let end = found.path.rfind('/').filter(|&end| end >= floor);
                found.path.truncate(end.ok_or(Errno::NotCapable)?);
                found.node = folder.parent();
            } else if name != "." {
                let before = found.path.len();
                found.path.extend(["/", name]);
                if name.len() > MAX_NAME_BYTES || found.path.len() > MAX_PATH_BYTES {
                    return Err(Errno::NameTooLong);
                }
                require(self.lists(&found.path) || self.write.cover(&found.path))?;
                (found.node, found.parent) = (folder.get(name), Some(at));
                if let Some(Body::Link(target)) = found.node.map(|id| &tree[id].body)
                    && (follows || wants_folder || !pending.is_empty())
                {
                    require(self.read.cover(&found.path))?;
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Errno::Loop);
                    }
                    found.wants_folder |= pending.is_empty() && target.ends_with('/');
                    push(&mut pending, target)?;
                    found.path.truncate(before);
                    found.node = Some(at);
                }
            }
        }
        match found.node {
            Some(id) if found.wants_folder && !tree[id].is_folder() => Err(Errno::NotFolder),
            _ => Ok(found),
        }
    }

    /// Whether it shows in its folder's listing.
    pub fn lists(&self, path: &str) -> bool {
        self.read.cover(path) || self.read.lie_in(path) || self.write.lie_in(path)
    }

    /// The caller holds what it returns.
    pub fn open(
        &self,
        tree: &mut Tree,
        (base, name): (Id, &str),
        how: Opening,
        now: u64,
    ) -> Result<(Id, Found), Errno> {
        let is_exclusive = how.creates && how.is_exclusive;
        let found = self.resolve(tree, base, name, how.follows && !is_exclusive)?;
        let id = match found.node.map(|id| (id, &tree[id].body)) {
            Some(_) if is_exclusive => return Err(Errno::Exists),
            Some((_, Body::Folder(_))) if how.writes || how.truncates || how.creates => {
                return Err(Errno::IsFolder);
            }
            Some((id, Body::Folder(_))) => id,
            Some((_, Body::Link(_))) => return Err(Errno::Loop),
            Some(_) if how.wants_folder => return Err(Errno::NotFolder),
            Some((id, Body::File(_))) => {
                require(!how.reads || self.read.cover(&found.path))?;
                require(!(how.writes || how.truncates) || self.changes(tree, &found))?;
                if how.truncates {
                    tree.resize(id, 0)?;
                    tree[id].times[1..].fill(now);
                }
                id
            }
            None if !how.creates => return Err(Errno::Absent),
            None if how.wants_folder => return Err(Errno::Invalid),
            None => {
                require(!how.reads || self.read.cover(&found.path))?;
                self.create(tree, &found, Body::file(), now)?
            }
        };
        tree.hold(id);
        Ok((id, found))
    }

    pub fn create(
        &self,
        tree: &mut Tree,
        found: &Found,
        body: Body,
        now: u64,
    ) -> Result<Id, Errno> {
        let parent = self.vacancy(tree, found, matches!(body, Body::Folder(_)))?;
        let id = tree.create(parent, found.name(), body, self.account)?;
        tree[id].times = [now; 3];
        touch(tree, parent, now);
        Ok(id)
    }

    /// Each name would lend its rights to the other, so it takes all rights to both.
    pub fn link(&self, tree: &mut Tree, from: &Found, to: &Found, now: u64) -> Result<(), Errno> {
        let id = from.existing()?;
        if tree[id].is_folder() {
            return Err(Errno::NotPermitted);
        }
        let parent = self.vacancy(tree, to, false)?;
        require(
            self.changes(tree, from) && self.read.cover(&from.path) && self.read.cover(&to.path),
        )?;
        tree.link(parent, to.name(), id)?;
        touch(tree, parent, now);
        Ok(())
    }

    pub fn remove(
        &self,
        tree: &mut Tree,
        found: &Found,
        is_folder: bool,
        now: u64,
    ) -> Result<(), Errno> {
        let id = found.existing()?;
        self.check_removable(tree, found, id, is_folder)?;
        let parent = found.parent.ok_or(Errno::Invalid)?;
        tree.unlink(parent, found.name());
        touch(tree, parent, now);
        Ok(())
    }

    /// Moving is copying as far as the rights go.
    pub fn rename(&self, tree: &mut Tree, from: &Found, to: &Found, now: u64) -> Result<(), Errno> {
        let id = from.existing()?;
        let (is_folder, (old, new)) =
            (tree[id].is_folder(), from.parent.zip(to.parent).ok_or(Errno::Invalid)?);
        require(self.changes(tree, from) && self.read.cover(&from.path) && self.changes(tree, to))?;
        require(!is_folder || self.holds_folders(&to.path))?;
        if to.wants_folder && !is_folder {
            return Err(Errno::NotFolder);
        } else if to.path.strip_prefix(&from.path).is_some_and(|rest| rest.starts_with('/')) {
            return Err(Errno::Invalid);
        }
        match to.node {
            Some(same) if same == id => return Ok(()),
            Some(other) => self.check_removable(tree, to, other, is_folder)?,
            None => {}
        }
        tree.hold(id);
        tree.unlink(new, to.name());
        tree.unlink(old, from.name());
        tree.link(new, to.name(), id).expect("it takes the entry that it gave up");
        tree.release(id);
        [old, new].into_iter().for_each(|folder| touch(tree, folder, now));
        Ok(())
    }

    pub fn target<'a>(&self, tree: &'a Tree, found: &Found) -> Result<&'a str, Errno> {
        let Body::Link(target) = &tree[found.existing()?].body else { return Err(Errno::Invalid) };
        require(self.read.cover(&found.path)).map(|()| &**target)
    }

    /// Whether it may be made, changed and removed.
    pub fn changes(&self, tree: &Tree, Found { path, node, .. }: &Found) -> bool {
        self.write.cover(path)
            && !path.starts_with(RECORDS)
            && !self.inputs.cover(path)
            // A link or another folder in its place could stand in for an input that is optional.
            && (path.is_empty() || !self.inputs.lie_in(path))
            && node.is_none_or(|id| !tree[id].is_fixed)
    }

    /// A right over one file is none over what would lie below a folder of that name.
    fn holds_folders(&self, path: &str) -> bool {
        self.write.iter().any(|place| place.is_folder() && place.covers(path))
    }

    /// The folder in which `found` may be made.
    fn vacancy(&self, tree: &Tree, found: &Found, is_folder: bool) -> Result<Id, Errno> {
        let parent = found.parent.filter(|_| found.node.is_none()).ok_or(Errno::Exists)?;
        if found.wants_folder && !is_folder {
            return Err(Errno::Absent);
        }
        require(self.changes(tree, found) && (!is_folder || self.holds_folders(&found.path)))
            .map(|()| parent)
    }

    fn check_removable(
        &self,
        tree: &Tree,
        found: &Found,
        id: Id,
        is_folder: bool,
    ) -> Result<(), Errno> {
        match tree.folder(id) {
            Ok(_) if !is_folder => Err(Errno::IsFolder),
            Err(errno) if is_folder => Err(errno),
            _ if !self.changes(tree, found) => Err(Errno::Access),
            Ok(folder) if !folder.is_empty() => Err(Errno::NotEmpty),
            _ => Ok(()),
        }
    }
}

/// Puts the parts of a relative path on a stack, the first on top.
fn push<'a>(pending: &mut Vec<&'a str>, path: &'a str) -> Result<(), Errno> {
    match path {
        "" => return Err(Errno::Absent),
        _ if path.len() > MAX_PATH_BYTES => return Err(Errno::NameTooLong),
        _ if path.starts_with('/') => return Err(Errno::NotCapable),
        _ if path.contains('\0') => return Err(Errno::Invalid),
        _ => pending.extend(path.rsplit('/').filter(|part| !part.is_empty())),
    }
    Ok(())
}

fn require(is_allowed: bool) -> Result<(), Errno> {
    if is_allowed { Ok(()) } else { Err(Errno::Access) }
}

/// The policy's own folders keep their times, since programs without rights in them see those.
fn touch(tree: &mut Tree, folder: Id, now: u64) {
    if !tree[folder].is_fixed {
        tree[folder].times[1..].fill(now);
    }
}
