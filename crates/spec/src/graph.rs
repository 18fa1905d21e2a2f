//! The order of a workflow's steps, by position. Nothing here recurses, so a chain may be of any length.

use crate::{Invalid, Problem, Workflow, suggest};

#[derive(Debug)]
pub struct Graph {
    before: Vec<Vec<usize>>,
    after: Vec<Vec<usize>>,
}

impl Graph {
    /// Names that match no step are left out; `problems` reports them.
    pub fn of(workflow: &Workflow) -> Self {
        let mut graph = Self { before: Vec::new(), after: vec![Vec::new(); workflow.steps.len()] };
        for (position, step) in workflow.steps.values().enumerate() {
            let mut before: Vec<_> =
                step.after.iter().filter_map(|name| workflow.steps.get_index_of(name)).collect();
            before.sort_unstable();
            before.dedup();
            before.iter().for_each(|earlier| graph.after[*earlier].push(position));
            graph.before.push(before);
        }
        graph
    }

    /// The steps that `step` waits for.
    pub fn before(&self, step: usize) -> &[usize] {
        &self.before[step]
    }

    /// The steps that wait for `step`.
    pub fn after(&self, step: usize) -> &[usize] {
        &self.after[step]
    }

    /// Every step that any of `steps` waits for, however indirectly.
    pub fn ancestors(&self, steps: &[usize]) -> Vec<usize> {
        let mut seen = vec![false; self.before.len()];
        let (mut found, mut open) = (Vec::new(), steps.to_vec());
        while let Some(step) = open.pop() {
            for &earlier in &self.before[step] {
                if !std::mem::replace(&mut seen[earlier], true) {
                    found.push(earlier);
                    open.push(earlier);
                }
            }
        }
        found
    }

    /// One cycle from each tangle, each step followed by one that it waits for.
    fn cycles(&self) -> Vec<Vec<usize>> {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            Unseen,
            OnPath(usize),
            Done,
        }
        let mut marks = vec![Mark::Unseen; self.before.len()];
        let mut cycles = Vec::new();
        for start in 0..marks.len() {
            let mut path = Vec::new();
            let mut next = Some(start);
            loop {
                match next.map(|step| (step, marks[step])) {
                    Some((step, Mark::Unseen)) => {
                        marks[step] = Mark::OnPath(path.len());
                        path.push((step, self.before[step].iter()));
                    }
                    Some((_, Mark::OnPath(from))) => {
                        cycles.push(path[from..].iter().map(|(step, _)| *step).collect());
                        path.drain(from..).for_each(|(step, _)| marks[step] = Mark::Done);
                    }
                    Some((_, Mark::Done)) => {}
                    None => path.pop().into_iter().for_each(|(step, _)| marks[step] = Mark::Done),
                }
                let Some((_, earlier)) = path.last_mut() else { break };
                next = earlier.next().copied();
            }
        }
        cycles
    }

    /// Missing steps and cycles.
    pub(crate) fn problems(workflow: &Workflow) -> impl Iterator<Item = Problem> {
        let steps = &workflow.steps;
        let at_edge =
            |invalid: Invalid, step: &str, at: usize| invalid.at(["steps", step, "after", &at.to_string()]);
        let missing = steps.iter().flat_map(move |(name, step)| {
            let unknown = step.after.iter().enumerate().filter(|(_, earlier)| !steps.contains_key(*earlier));
            unknown.map(move |(at, earlier)| {
                let hint = suggest(
                    earlier.as_str(),
                    steps.keys().filter(|other| *other != name).map(|name| name.as_str()),
                );
                at_edge(Invalid::new(format!("there is no step `{earlier}`")).hint(hint), name.as_str(), at)
            })
        });
        let cycles = Self::of(workflow).cycles().into_iter().map(move |cycle| {
            const NAMED: usize = 20;
            let name = |turn: usize| workflow.step(cycle[turn % cycle.len()]).0.as_str();
            let mut names: Vec<_> = (0..cycle.len().min(NAMED)).map(name).collect();
            names.extend((cycle.len() > NAMED).then_some("…").into_iter().chain([name(0)]));
            let invalid = Invalid::new(format!("these steps form a cycle: {}", names.join(" → ")));
            let at =
                steps[cycle[0]].after.iter().position(|earlier| earlier.as_str() == name(1)).unwrap_or(0);
            at_edge(invalid.hint("each waits for the next; remove one of them from `after`"), name(0), at)
        });
        missing.chain(cycles)
    }
}
