//! Reads manifest files, and shows their problems in place, whoever found them.

use std::io::Read;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use anyhow::Result;
use neap_core::Room;
use neap_server::Home;
use neap_spec::{Manifest, ManifestFile, Problem, Queue, Settings, limits};
use serde::Serialize;

use crate::connection::remote_url;
use crate::exit::{BadInput, bad_input};
use crate::terminal::counted;
use crate::uploads::Uploader;

pub struct Loaded<T = Manifest> {
    /// As it is shown.
    pub name: String,
    /// What the paths in it are relative to.
    pub folder: PathBuf,
    pub file: ManifestFile<T>,
}

#[derive(Serialize)]
pub struct Located<'a> {
    file: &'a str,
    line: usize,
    column: usize,
    message: &'a str,
    hint: Option<&'a str>,
}

impl<T> Loaded<T> {
    pub fn read(path: &Path, parse: fn(&[u8]) -> ManifestFile<T>) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let mut bytes = Vec::new();
        // One byte past the limit is enough to refuse it.
        let mut read = |from: &mut dyn Read| from.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
        let result = if is_stdin {
            read(&mut std::io::stdin())
        } else {
            std::fs::File::open(path).and_then(|mut file| read(&mut file))
        };
        result.map_err(|error| bad_input(format!("cannot read {}: {error}", path.display())))?;
        let name = if is_stdin { "(standard input)".into() } else { path.display().to_string() };
        Ok(Self { name, folder: Path::new(".").join(path.parent().unwrap_or(path)), file: parse(&bytes) })
    }

    fn sorted_problems(&self) -> Vec<&Problem> {
        let mut problems: Vec<_> = self.file.problems.iter().collect();
        problems.sort_by_cached_key(|problem| self.file.locate(problem).start);
        problems
    }

    pub fn located_problems(&self) -> impl Iterator<Item = Located<'_>> {
        self.sorted_problems().into_iter().map(|problem| {
            let (line, column) = self.file.position(problem);
            Located {
                file: &self.name,
                line,
                column,
                message: &problem.message,
                hint: problem.hint.as_deref(),
            }
        })
    }

    fn render(&self, problem: &Problem) -> String {
        // Only the first line of the value is shown, so the cost does not grow with the file.
        let text = &self.file.text;
        let bytes = self.file.locate(problem);
        let start = text.floor_char_boundary(bytes.start);
        let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[line_start..].lines().next().unwrap_or_default();
        let within = |at: usize| line.floor_char_boundary(at.max(start) - line_start);
        let snippet =
            Snippet::source(line).path(self.name.as_str()).line_start(self.file.position(problem).0);
        let snippet = snippet.annotation(AnnotationKind::Primary.span(within(start)..within(bytes.end)));
        let hint = problem.hint.as_deref().map(|hint| Level::HELP.with_name("hint").message(hint));
        let renderer = if console::colors_enabled_stderr() { Renderer::styled() } else { Renderer::plain() };
        renderer
            .render(&[Level::ERROR.primary_title(problem.message.as_str()).element(snippet).elements(hint)])
    }
}

/// An error that shows every problem of the files, if they have any.
pub fn refuse_problems<T>(files: &[Loaded<T>]) -> Result<()> {
    let rendered =
        files.iter().flat_map(|file| file.sorted_problems().into_iter().map(|problem| file.render(problem)));
    let mut rendered: Vec<_> = rendered.collect();
    match rendered.len() {
        0 => return Ok(()),
        1 => {}
        count if count >= limits::PROBLEMS => rendered.push(format!("{count} problems; there may be more")),
        count => rendered.push(counted(count, "problem")),
    }
    Err(BadInput::Rendered(rendered.join("\n\n")).into())
}

pub fn settings(path: &Path) -> Result<Settings> {
    let mut loaded = [Loaded::read(path, Settings::parse)?];
    // A problem is shown with its line, and may end up in a log.
    let password = regex::Regex::new(r"://[^\s:/@]*:(\S+)@|password=([^\s&]+)")?;
    let text = &mut loaded[0].file.text;
    let found = password.captures_iter(text).filter_map(|found| Some(found.get(1).or(found.get(2))?.range()));
    for range in found.collect::<Vec<_>>() {
        text.replace_range(range.clone(), &"*".repeat(range.len()));
    }
    refuse_problems(&loaded)?;
    let [loaded] = loaded;
    Ok(loaded.file.manifests.into_iter().fold(Settings::default(), |earlier, (_, later)| later.or(earlier)))
}

/// The manifests of a command's files.
pub struct Manifests {
    pub files: Vec<Loaded>,
    pub uploader: Uploader,
}

/// Which file a manifest is from, and which of its documents.
pub type Origin = (usize, usize);

impl Manifests {
    /// Finds all that can be found without a server, but for sizes.
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        Ok(Self::of(
            paths
                .iter()
                .map(|path| read_all(path))
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten()
                .collect(),
        ))
    }

    pub fn of(files: Vec<Loaded>) -> Self {
        let mut manifests = Self { files: Vec::new(), uploader: Uploader::default() };
        for mut loaded in files {
            for (document, manifest) in &loaded.file.manifests {
                let problems = manifests.uploader.find(manifest, &loaded.folder);
                loaded
                    .file
                    .problems
                    .extend(problems.into_iter().map(|problem| problem.in_document(*document)));
            }
            manifests.files.push(loaded);
        }
        manifests
    }

    pub fn all(&self) -> impl Iterator<Item = (Origin, &Manifest)> {
        let files = self.files.iter().enumerate();
        files.flat_map(|(file, loaded)| {
            loaded.file.manifests.iter().map(move |(document, manifest)| ((file, *document), manifest))
        })
    }

    /// Adds what a server would say of them, as far as that is known here: sizes, and names used twice.
    pub fn check_as_a_server_would(&mut self) {
        let queues =
            self.all().filter_map(|(_, manifest)| manifest.as_queue()).map(|queue| (&queue.name, queue));
        let queues: std::collections::BTreeMap<_, _> = queues.collect();
        let room = local_room();
        let (origins, manifests): (Vec<_>, Vec<_>) = self.all().unzip();
        let sizes = manifests.iter().enumerate().flat_map(|(number, manifest)| {
            let lineage = manifest.path().into_iter().flat_map(|path| path.queue.lineage());
            let lineage: Vec<&Queue> = lineage.filter_map(|path| queues.get(&path).copied()).collect();
            neap_core::size_problems(manifest, &lineage, room.as_ref(), None)
                .into_iter()
                .map(move |problem| problem.in_document(number))
        });
        let problems =
            sizes.chain(Manifest::duplicates(manifests.iter().copied())).take(limits::PROBLEMS).collect();
        self.attach(problems, &origins);
    }

    /// Stops at problems. A server is not asked then, so its part is done here, to show them all at once.
    pub fn accept(&mut self) -> Result<()> {
        if self.files.iter().any(|loaded| !loaded.file.problems.is_empty()) {
            self.check_as_a_server_would();
        }
        refuse_problems(&self.files)
    }

    /// Shows a server's refusal in the files. `sent` says where each document that it got came from.
    pub fn locate(&mut self, error: neap_api::Error, sent: &[Origin]) -> anyhow::Error {
        if let neap_api::Error::Refused { failure, .. } = &error {
            self.attach(failure.problems.clone(), sent);
        }
        refuse_problems(&self.files).err().unwrap_or(error.into())
    }

    fn attach(&mut self, problems: Vec<Problem>, origins: &[Origin]) {
        for problem in problems {
            if let Some((file, document)) = origins.get(problem.document) {
                self.files[*file].file.problems.push(problem.in_document(*document));
            }
        }
    }
}

/// A file, or the YAML and JSON files beneath a folder. Hidden ones are passed over, and those that the others upload.
fn read_all(path: &Path) -> Result<Vec<Loaded>> {
    if !path.is_dir() {
        return Ok(vec![Loaded::read(path, ManifestFile::parse)?]);
    }
    let is_shown = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.')
    };
    let mut files = Vec::new();
    for entry in
        walkdir::WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown)
    {
        let entry = entry.map_err(bad_input)?;
        let name = entry.file_name().to_string_lossy();
        if entry.file_type().is_file() && has_manifests_ending(&name) && !name.ends_with(".schema.json") {
            files.push((entry.path().canonicalize()?, Loaded::read(entry.path(), ManifestFile::parse)?));
        }
    }
    let sources = files.iter().flat_map(|(_, loaded)| {
        let sources = loaded.file.manifests.iter().flat_map(|(_, manifest)| manifest.sources());
        sources.filter_map(|(_, source)| loaded.folder.join(source.as_str()).canonicalize().ok())
    });
    let uploaded: std::collections::HashSet<_> = sources.collect();
    // One that says what kind it is stays, or a mistake in it would have it pruned.
    files.retain(|(path, loaded)| {
        loaded.file.has_kind() || !path.ancestors().any(|path| uploaded.contains(path))
    });
    if files.is_empty() {
        return Err(bad_input(format!("there is no manifest in {}", path.display())));
    }
    Ok(files.into_iter().map(|(_, loaded)| loaded).collect())
}

pub fn has_manifests_ending(name: &str) -> bool {
    [".yaml", ".yml", ".json"].iter().any(|ending| name.to_lowercase().ends_with(ending))
}

/// The size of the local server's node, whether it is running or not. A remote server's could be any.
fn local_room() -> Option<Room> {
    let home = Home::locate().ok().filter(|_| remote_url().is_none())?;
    let running = home.address().filter(|address| address.pid.is_some()).map(|address| address.size);
    let size = running
        .unwrap_or_else(|| neap_server::local_size(&settings(&home.settings()).unwrap_or_default()))?;
    Some(Room { largest: size.clone(), total: size, ..Room::default() })
}
