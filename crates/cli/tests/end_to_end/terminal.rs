//! What a person sees on a real terminal.

use crate::harness::{Neap, Outcome, PROGRAM, gate, until};

struct Terminal<'a>(&'a Neap);

impl<'a> Terminal<'a> {
    fn running(neap: &'a Neap, arguments: &str) -> Self {
        let terminal = Self(neap);
        let script = format!("trap : INT; {PROGRAM} {arguments}; echo status $?; read _");
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", &script]).expect(0);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(
            self.0
                .program("tmux")
                .env("LANG", "C.UTF-8")
                .args(["-u", "-f", "/dev/null", "-S", "tmux"])
                .args(arguments),
        )
    }

    /// The screen, once it holds all of `texts`.
    #[track_caller]
    fn showing(&self, texts: &[&str]) -> String {
        let mut screen = String::new();
        until(|| {
            screen = self.tmux(&["capture-pane", "-p"]).stdout;
            texts.iter().all(|text| screen.contains(text))
        });
        screen
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn the_step_tree_is_redrawn_in_place_beneath_the_output() {
    let neap = Neap::new();
    let steps = format!(
        "first: {{run: [printf, 'hello\\033[2J\\n']}}\n  parts: {{after: first, count: 3, run: '[ $NEAP_INDEX = 0 ] || {}'}}\n  last: {{after: parts, run: x}}",
        gate("never")
    );
    neap.write("w.yaml", &format!("kind: Workflow\nname: w\nsteps:\n  {steps}"));
    let terminal = Terminal::running(&neap, "run w.yaml");
    terminal.showing(&["first | hello␛[2J", "├─ ✓ first", "1 of 3, 2 running", "└─ ○ last", "after parts"]);
    terminal.tmux(&["send-keys", "C-c"]);
    let screen = terminal.showing(&["status 1"]);
    assert!(
        screen.contains("cancelling r1")
            && screen.contains("├─ – parts")
            && screen.contains("r1 cancelled after"),
        "{screen}"
    );
    assert_eq!(
        (screen.matches("r1 default/w").count(), screen.matches("✓ first").count()),
        (1, 1),
        "{screen}"
    );
}

#[test]
fn a_single_command_has_the_terminal_to_itself() {
    let neap = Neap::new();
    neap.write("ask", &format!("printf 'working... '; {}; printf done", gate("go")));
    let terminal = Terminal::running(&neap, "run -- sh ask");
    assert_eq!(terminal.showing(&["working..."]).trim(), "working...");
    neap.write("go", "");
    assert!(terminal.showing(&["status 0"]).starts_with("working... done\nr1 succeeded in"));
}

#[test]
fn without_a_terminal_progress_is_plain_lines() {
    let neap = Neap::new();
    let steps = "a: {run: '[ $NEAP_ATTEMPT = 2 ]', retries: 1, backoff: 1s}, b: {run: exit 1, after: a}, c: {run: x, after: b}";
    let outcome = neap.run(&format!("{{kind: Workflow, name: w, steps: {{{steps}}}}}")).expect(1);
    assert!(!outcome.stderr.contains('\x1b'));
    outcome
        .says("r1 a succeeded in")
        .says("r1 b running\n")
        .says("r1 c skipped\n")
        .says("r1 failed after")
        .says("  b: exit code 1\n");
}
